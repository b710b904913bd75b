/* The host times this to find the peak rate of multiply-adds. Each work-item runs CHAINS independent sequences of them,
 * which is enough to fill a GPU's pipeline or a CPU's vector units. */
KERNEL peak(INPUT seeds, OUTPUT output, int steps) {
    const float scale = seeds[CHAINS], shift = seeds[CHAINS + 1];
    float values[CHAINS];
    UNROLLED for (int i = 0; i < CHAINS; i++) values[i] = seeds[i] + ITEM;
    for (int step = 0; step < steps; step++)
        UNROLLED for (int i = 0; i < CHAINS; i++) values[i] = values[i] * scale + shift;
    UNROLLED for (int i = 0; i < CHAINS; i++) output[ITEM * CHAINS + i] = values[i];
}
