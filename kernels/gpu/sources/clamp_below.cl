/* Makes each float whose magnitude is below `bound` a zero of its sign. On bits, so no FP mode matters. */
KERNEL clamp_below(GLOBAL unsigned *bits, int size, int bound) {
    if (ITEM < size && (int)(bits[ITEM] & 0x7FFFFFFFu) < bound) bits[ITEM] &= 0x80000000u;
}
