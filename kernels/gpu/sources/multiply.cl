/* Products of values that the compiler can't see, which show the mode that a device really runs in. */
KERNEL multiply(INPUT left, INPUT right, OUTPUT product, int size) {
    if (ITEM < size) product[ITEM] = left[ITEM] * right[ITEM];
}
