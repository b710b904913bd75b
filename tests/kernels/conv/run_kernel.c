/* Runs one convolution kernel with the register tile that the compiler's command line defines, on any CPU.
 *
 * Usage: run_kernel direct|depthwise PARTS COUNT. It splits the work as for PARTS threads, and runs COUNT of the parts.
 * Standard input holds the shape, input, weight, bias and output, each after its size in bytes. Each gets an allocation
 * of exactly that size, so that AddressSanitizer sees any access outside it. The output is written to standard output.
 */
#define VARIANT variant
#define TARGET
#include "conv/variant.h"

int main(int count, char **words) {
    enum { SHAPE, INPUT, WEIGHT, BIAS, OUTPUT, ARRAYS };
    static void *arrays[ARRAYS];
    int64_t size;
    for (int i = 0; i < ARRAYS; i++)
        if (!fread(&size, sizeof size, 1, stdin) || !fread(arrays[i] = malloc(size), size, 1, stdin)) return 1;

    Job job = {*(Shape *)arrays[SHAPE], arrays[INPUT], arrays[WEIGHT], arrays[BIAS], NULL, arrays[OUTPUT]};
    Kernel *kernel = strcmp(words[1], "direct") ? variant.depthwise : variant.direct;
    for (int parts = atoi(words[2]), part = atoi(words[3]) - 1; part >= 0; part--)
        if (!kernel(&job, part, parts)) return 1;
    return !fwrite(job.output, size, 1, stdout);
}
