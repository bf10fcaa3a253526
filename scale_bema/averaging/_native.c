/* The update and the read in one pass on one x86-64 core, where torch's own operations fall short
 * of the memory's speed. native.py decides when they run. The operations and their order are those
 * of torch's lerp and add, so that both paths give the same bits. */

#include <math.h>
#include <stdint.h>
#include <string.h>

#define VECTORISED __attribute__((target("avx2,fma")))

int supported(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

/* state += beta * (target - state), for each of `count` pairs of tensors. */
VECTORISED void update(int64_t count, float **states, const float **targets, const int64_t *sizes,
                       float beta) {
    for (int64_t tensor = 0; tensor < count; tensor++) {
        float *restrict state = states[tensor];
        const float *restrict target = targets[tensor];
        const int64_t size = sizes[tensor];
        if (beta < 0.5f) {
            for (int64_t i = 0; i < size; i++)
                state[i] = fmaf(beta, target[i] - state[i], state[i]);
        } else { /* from the nearer end, so that beta = 1 gives the target exactly */
            const float rest = beta - 1;
            for (int64_t i = 0; i < size; i++)
                state[i] = fmaf(rest, target[i] - state[i], target[i]);
        }
    }
}

/* out = base + alpha * (plus - minus), or base alone if `plus` is null.
 * `out` is bf16 or fp32. Returns whether all values are finite. */
VECTORISED int read_blend(void *restrict out, int bf16, const float *base, const float *plus,
                          const float *minus, float alpha, int64_t size) {
    const uint32_t exponent = 0x7f800000;
    uint32_t largest = 0;
    for (int64_t i = 0; i < size; i++) {
        float value = base[i];
        if (plus)
            value = fmaf(alpha, plus[i] - minus[i], value);
        uint32_t bits;
        memcpy(&bits, &value, sizeof bits);
        largest = (bits & exponent) > largest ? bits & exponent : largest;
        if (bf16) { /* to nearest, ties to even; NaN keeps an exponent of all ones */
            const uint32_t nudge = (bits & exponent) == exponent ? 0 : 0x7fff + (bits >> 16 & 1);
            ((uint16_t *)out)[i] = (bits + nudge) >> 16;
        } else {
            ((float *)out)[i] = value;
        }
    }
    return largest != exponent;
}
