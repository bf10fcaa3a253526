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

static const uint32_t EXPONENT = 0x7f800000;

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* To nearest, ties to even. NaN keeps an exponent of all ones. */
static inline uint16_t to_bf16(uint32_t bits) {
    const uint32_t nudge = (bits & EXPONENT) == EXPONENT ? 0 : 0x7fff + (bits >> 16 & 1);
    return (bits + nudge) >> 16;
}

/* out = base + alpha * (plus - minus), or base alone if `plus` is null.
 * `out` is bf16 or fp32, and may be one of the terms. Returns whether all values are finite. */
VECTORISED int read_blend(void *out, int bf16, const float *base, const float *plus,
                          const float *minus, float alpha, int64_t size) {
    uint32_t largest = 0;
#pragma GCC ivdep
    for (int64_t i = 0; i < size; i++) {
        float value = base[i];
        if (plus)
            value = fmaf(alpha, plus[i] - minus[i], value);
        const uint32_t exponent = bits_of(value) & EXPONENT;
        largest = exponent > largest ? exponent : largest;
        if (bf16)
            ((uint16_t *)out)[i] = to_bf16(bits_of(value));
        else
            ((float *)out)[i] = value;
    }
    return largest != EXPONENT;
}

/* `read_blend` into bf16 weights that are `master`, rounded. If they are not, it leaves them as
 * they were and returns -1. In blocks this short, the check hides in the wait for memory. */
VECTORISED int replace_rounded(uint16_t *out, const float *master, const float *base,
                               const float *plus, const float *minus, float alpha, int64_t size) {
    const int64_t block = 256;
    int finite = 1;
    for (int64_t at = 0; at < size; at += block) {
        const int64_t count = size - at < block ? size - at : block;
        uint16_t differences = 0;
        for (int64_t i = at; i < at + count; i++)
            differences |= out[i] ^ to_bf16(bits_of(master[i]));
        if (differences) {
            read_blend(out, 1, master, NULL, NULL, 0, at);
            return -1;
        }
        finite &= read_blend(out + at, 1, base + at, plus ? plus + at : NULL,
                             plus ? minus + at : NULL, alpha, count);
    }
    return finite;
}
