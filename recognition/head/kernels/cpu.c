/* The head's fused CPU kernels. plain.py says what each computes; cpu.py builds and calls them.
 * No result depends on the number of threads. */
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define SMALLEST_NORM 1e-12f
/* Sampled rows are scattered, so the hardware cannot guess the next one. */
#define ROWS_AHEAD 2

/* Denormals become zero inside a kernel only: the mode is per thread, and the caller's own. */
#ifdef __SSE__
#include <xmmintrin.h>
INLINE unsigned flush_denormals(void) {
    unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | 0x8040);
    return mode;
}
INLINE void restore_denormals(unsigned mode) { _mm_setcsr(mode); }
#else
INLINE unsigned flush_denormals(void) { return 0; }
INLINE void restore_denormals(unsigned mode) { (void)mode; }
#endif

INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

INLINE uint32_t to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

INLINE void prefetch_row(const void *matrix, int64_t row, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += 64)
        __builtin_prefetch((const char *)matrix + row * bytes + at, 0, 2);
}

INLINE float load(const void *state, int64_t at, int bf16) {
    return bf16 ? from_bits((uint32_t)((const uint16_t *)state)[at] << 16)
                : ((const float *)state)[at];
}

INLINE void store(void *state, int64_t at, float value, int bf16, uint32_t position) {
    if (bf16) {
        uint32_t noise = position * 0x2C1B3C6Du;
        noise = (noise ^ (noise >> 15)) * 0x297A2D39u;
        ((uint16_t *)state)[at] = (to_bits(value) + (noise >> 16)) >> 16;
    } else {
        ((float *)state)[at] = value;
    }
}

/* exp(x) = 2^n * exp(r) with |r| <= ln(2)/2, by Taylor's series to about one unit in the last
 * place. NaN stays NaN. */
INLINE float exp_or_zero(float x, float lowest) {
    const float rounder = 12582912.0f; /* 1.5 * 2^23: adding it leaves n in the low bits */
    float shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    float r = x - n * 0.693359375f + n * 2.12194440e-4f;
    float series = 1.0f / 5040;
    series = series * r + 1.0f / 720;
    series = series * r + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 0.5f;
    series = series * r + 1.0f;
    series = series * r + 1.0f;
    float value = series * from_bits((to_bits(shifted) + 127u) << 23);
    return x < lowest ? 0.0f : value;
}

/* The gradient for w is stretch * (g - along * w), where g * factor is that for w / |w|. */
INLINE void through_norm(const float *w, const float *g, int64_t width, float factor,
                         float *stretch, float *along) {
    float ww = 0, wg = 0;
#pragma omp simd reduction(+ : ww, wg)
    for (int64_t j = 0; j < width; j++) {
        ww += w[j] * w[j];
        wg += w[j] * g[j];
    }
    float norm = sqrtf(ww);
    norm = norm < SMALLEST_NORM ? SMALLEST_NORM : norm;
    *stretch = factor / norm;
    *along = wg / (norm * norm);
}

void unit_rows(const float *centers, const int64_t *rows, float *out, int64_t count,
               int64_t width, int64_t threads) {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t i = 0; i < count; i++) {
        if (i + ROWS_AHEAD < count) prefetch_row(centers, rows[i + ROWS_AHEAD], 4 * width);
        const float *w = centers + rows[i] * width;
        float ww = 0;
#pragma omp simd reduction(+ : ww)
        for (int64_t j = 0; j < width; j++) ww += w[j] * w[j];
        float norm = sqrtf(ww), inverse = 1 / (norm < SMALLEST_NORM ? SMALLEST_NORM : norm);
#pragma omp simd
        for (int64_t j = 0; j < width; j++) out[i * width + j] = w[j] * inverse;
    }
}

/* 16 x 16 values, so that whole cache lines are read and written. */
INLINE void transpose_block(const float *in, int64_t in_stride, float *out, int64_t out_stride) {
    float rows[256], columns[256];
    for (int i = 0; i < 16; i++) memcpy(rows + 16 * i, in + i * in_stride, 64);
    for (int j = 0; j < 16; j++)
        for (int i = 0; i < 16; i++) columns[16 * j + i] = rows[16 * i + j];
    for (int j = 0; j < 16; j++) memcpy(out + j * out_stride, columns + 16 * j, 64);
}

void transpose(const float *in, float *out, int64_t count, int64_t width, int64_t threads) {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t first = 0; first < width; first += 16) {
        const int64_t last = first + 16 < width ? first + 16 : width;
        const int64_t blocked = last - first == 16 ? count - count % 16 : 0;
        for (int64_t i = 0; i < blocked; i += 16)
            transpose_block(in + i * width + first, width, out + first * count + i, count);
        for (int64_t j = first; j < last; j++)
            for (int64_t i = blocked; i < count; i++) out[j * count + i] = in[i * width + j];
    }
}

void hide(float *cosines, const int64_t *places, int64_t start, int64_t sub_centers,
          int64_t count, int64_t samples, int64_t threads) {
    (void)threads;
    for (int64_t k = 0; k < sub_centers; k++)
        for (int64_t j = 0; j < samples; j++) {
            const int64_t row = places[k * samples + j] - start;
            if (row >= 0 && row < count) cosines[row * samples + j] = -INFINITY;
        }
}

/* `peaks` is raised in place, `sums` starts at zero, and `out` may be `cosines`. */
void exponentiate(const float *cosines, float *peaks, float *sums, float *out, int64_t count,
                  int64_t samples, double scale, double offset, double lowest, int64_t threads) {
    const int64_t share = ((samples + threads - 1) / threads + 15) / 16 * 16;
    const float s = scale, lift = offset, limit = lowest;
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t thread = 0; thread < threads; thread++) {
        const int64_t first = thread * share;
        const int64_t last = first + share < samples ? first + share : samples;
        unsigned mode = flush_denormals();
        for (int64_t i = 0; i < count; i++) {
            const float *row = cosines + i * samples;
#pragma omp simd
            for (int64_t j = first; j < last; j++) {
                float cosine = row[j], peak = peaks[j];
                peaks[j] = cosine > peak ? cosine : peak;
            }
        }
        for (int64_t i = 0; i < count; i++) {
#pragma omp simd
            for (int64_t j = first; j < last; j++) {
                float value = exp_or_zero(s * (cosines[i * samples + j] - peaks[j]) + lift, limit);
                out[i * samples + j] = value;
                sums[j] += value;
            }
        }
        restore_denormals(mode);
    }
}

void add_samples(float *gradient, const int64_t *places, const int64_t *samples,
                 const float *directions, const float *factors, int64_t start, int64_t size,
                 int64_t count, int64_t width, int64_t threads) {
    (void)threads;
    for (int64_t i = 0; i < size; i++) {
        const int64_t row = places[i] - start;
        if (row < 0 || row >= count) continue;
        const float *direction = directions + samples[i] * width, factor = factors[samples[i]];
        /* fmaf rounds the product before it is added, as the plain kernel does. */
#pragma omp simd
        for (int64_t j = 0; j < width; j++)
            gradient[row * width + j] += fmaf(factor, direction[j], 0.0f);
    }
}

INLINE void sgd_row(float *w, void *velocity, const float *g, int64_t start, int64_t width,
                    float factor, float lr, float momentum, float decay, uint32_t seed, int bf16) {
    float stretch, along;
    through_norm(w, g, width, factor, &stretch, &along);
#pragma omp simd
    for (int64_t j = 0; j < width; j++) {
        float v = stretch * (g[j] - along * w[j]) + decay * w[j];
        v += momentum * load(velocity, start + j, bf16);
        store(velocity, start + j, v, bf16, (uint32_t)start + (uint32_t)j + seed);
        w[j] -= lr * v;
    }
}

void sgd(float *centers, void *velocity, const int64_t *rows, const float *gradient,
         const float *factor, int64_t count, int64_t width, double lr, double momentum,
         double decay, int64_t seed, int64_t bf16, int64_t threads) {
#pragma omp parallel num_threads(threads)
    {
        unsigned mode = flush_denormals();
#pragma omp for schedule(static)
        for (int64_t i = 0; i < count; i++) {
            if (i + ROWS_AHEAD < count) {
                prefetch_row(centers, rows[i + ROWS_AHEAD], 4 * width);
                prefetch_row(velocity, rows[i + ROWS_AHEAD], (bf16 ? 2 : 4) * width);
            }
            const int64_t start = rows[i] * width;
            const float *g = gradient + i * width;
            /* A constant last argument gives each dtype its own vectorised loop. */
            if (bf16)
                sgd_row(centers + start, velocity, g, start, width, *factor, lr, momentum, decay,
                        seed, 1);
            else
                sgd_row(centers + start, velocity, g, start, width, *factor, lr, momentum, decay,
                        seed, 0);
        }
        restore_denormals(mode);
    }
}

struct adam_rule {
    float *centers;
    void *mean, *square;
    int32_t *steps;
    int64_t width;
    double beta1, beta2;
    float eps, decay;
    uint32_t seed;
};

INLINE void adam_row(struct adam_rule rule, int64_t row, const float *g, const float *factor,
                     const float *rate, float *squares, int bf16) {
    const int64_t width = rule.width, start = row * width;
    float *w = rule.centers + start, mean[width], square[width];
#pragma omp simd
    for (int64_t j = 0; j < width; j++) {
        mean[j] = load(rule.mean, start + j, bf16);
        square[j] = load(rule.square, start + j, bf16);
    }
    if (g) {
        float stretch, along, beta2 = rule.beta2, new1 = 1 - rule.beta1, new2 = 1 - rule.beta2;
        through_norm(w, g, width, *factor, &stretch, &along);
#pragma omp simd
        for (int64_t j = 0; j < width; j++) {
            float slope = stretch * (g[j] - along * w[j]);
            uint32_t position = (uint32_t)start + (uint32_t)j;
            mean[j] += new1 * (slope - mean[j]);
            square[j] = beta2 * square[j] + new2 * slope * slope;
            store(rule.mean, start + j, mean[j], bf16, position + rule.seed);
            store(rule.square, start + j, square[j], bf16, position + ~rule.seed);
        }
        rule.steps[row]++;
    }
    const float unbias1 = 1 / (1 - pow(rule.beta1, rule.steps[row]));
    const float unbias2 = 1 / (1 - pow(rule.beta2, rule.steps[row]));
    float ww = 0, uu = 0, *update = mean;
#pragma omp simd reduction(+ : ww, uu)
    for (int64_t j = 0; j < width; j++) {
        update[j] = mean[j] * unbias1 / (sqrtf(square[j] * unbias2) + rule.eps) + rule.decay * w[j];
        ww += w[j] * w[j];
        uu += update[j] * update[j];
    }
    squares[0] = ww;
    squares[1] = uu;
    if (rate) {
        const float lr = *rate;
#pragma omp simd
        for (int64_t j = 0; j < width; j++) w[j] -= lr * update[j];
    }
}

void adam(float *centers, void *mean, void *square, int32_t *steps, const int64_t *rows,
          const float *gradient, const float *factor, const float *rate, float *squares,
          int64_t count, int64_t width, double beta1, double beta2, double eps, double decay,
          int64_t seed, int64_t bf16, int64_t threads) {
    const struct adam_rule rule = {centers, mean, square, steps, width, beta1, beta2,
                                   eps,     decay, seed};
#pragma omp parallel num_threads(threads)
    {
        unsigned mode = flush_denormals();
#pragma omp for schedule(static)
        for (int64_t i = 0; i < count; i++) {
            if (i + 1 < count) {
                prefetch_row(centers, rows[i + 1], 4 * width);
                prefetch_row(mean, rows[i + 1], (bf16 ? 2 : 4) * width);
                prefetch_row(square, rows[i + 1], (bf16 ? 2 : 4) * width);
            }
            const float *g = gradient ? gradient + i * width : 0;
            if (bf16)
                adam_row(rule, rows[i], g, factor, rate, squares + 2 * i, 1);
            else
                adam_row(rule, rows[i], g, factor, rate, squares + 2 * i, 0);
        }
        restore_denormals(mode);
    }
}
