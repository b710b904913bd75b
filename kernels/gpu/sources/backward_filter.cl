/* The gradient of a depthwise filter. `gradient` is the gradient of the convolution's output. Each work-group
 * computes the gradient of one weight, and has WORK_GROUP work-items, which must be a power of two.
 *
 * With REDUCE_EACH_STEP the group adds up its products in every iteration, which needs barriers each time.
 * Without it, each work-item keeps a private sum, and the group adds those up once at the end.
 */

/* Sums `value` over the work-group. Only the first work-item gets the whole sum. */
FUNCTION float group_sum(SHARED_POINTER float *partial, float value) {
    partial[ITEM_IN_GROUP] = value;
    for (int reach = WORK_GROUP / 2; reach > 0; reach /= 2) {
        BARRIER();
        if (ITEM_IN_GROUP < reach) partial[ITEM_IN_GROUP] += partial[ITEM_IN_GROUP + reach];
    }
    BARRIER(); /* the last iteration must finish reading `partial` before a later call overwrites it */
    return partial[ITEM_IN_GROUP];
}

KERNEL backward_filter(GLOBAL const Shape *shape, INPUT input, INPUT gradient, OUTPUT output) {
    SHARED float partial[WORK_GROUP];
    const Shape s = READ_SHAPE(shape);
    const int pixels = s.out_height * s.out_width, terms = s.batch * pixels;
    const int kx = GROUP % s.kernel_x, ky = GROUP / s.kernel_x % s.kernel_y;
    const int channel = GROUP / s.kernel_x / s.kernel_y;

    float sum = 0.0f;
    for (int first = 0; first < terms; first += WORK_GROUP) {
        int term = first + ITEM_IN_GROUP, pixel = term % pixels, plane = term / pixels * s.channels + channel;
        int offset = tap_offset(s, pixel / s.out_width, pixel % s.out_width, ky, kx);
        /* Unlike one `if` around both loads, these compile without a branch, so iterations can overlap their loads. */
        float value = ((term < terms) & (offset >= 0)) ? input[plane * s.height * s.width + offset] : 0.0f;
        float product = value * (term < terms ? gradient[plane * pixels + pixel] : 0.0f);
        sum += REDUCE_EACH_STEP ? group_sum(partial, product) : product;
    }
    if (!REDUCE_EACH_STEP) sum = group_sum(partial, sum);
    if (ITEM_IN_GROUP == 0) output[GROUP] = sum;
}
