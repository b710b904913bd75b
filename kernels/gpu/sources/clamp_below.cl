/* Zeroes each float whose magnitude is below a threshold, and keeps its sign. `bound` is the threshold's bit pattern.
 * The floats are compared as integers, so the device's flush-to-zero mode can't change the result. */
KERNEL clamp_below(GLOBAL unsigned *bits, int size, int bound) {
    if (ITEM < size && (int)(bits[ITEM] & 0x7FFFFFFFu) < bound) bits[ITEM] &= 0x80000000u;
}
