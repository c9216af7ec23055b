// Elementary functions of vectors, each within a few units in the last place of float32, and the activations.
#pragma once

#include "vector.h"

enum { NO_ACTIVATION, SILU, GELU, EXACT_GELU, RELU, SIGMOID, TANH, CLAMPED };

typedef struct {
    i64 kind;
    double limit, slope;  // of CLAMPED
} Activation;

#define ROUNDER 12582912.f  // adding 1.5 * 2^23 rounds to an integer, and leaves that in the low bits

// 2^n * e^r with |r| <= ln(2) / 2, and Taylor's series for the latter.
INLINE floats exponential(floats x) {
    floats bounded = smaller(splat(88), x), shifted = bounded * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
    floats r = bounded - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) in two parts, of which the first is exact
    floats series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return choose(x < -87, splat(0), series * (floats)(((words)shifted + 127) << 23));
}

// Of a positive normal number 2^n * m with m near 1, by the series of ln(m) = 2 * atanh((m - 1) / (m + 1)).
INLINE floats logarithm(floats x) {
    ints n = ((ints)x - 0x3F3504F3) >> 23;  // the bits of sqrt(1 / 2)
    floats m = (floats)((words)x - ((words)n << 23)), s = (m - 1) / (m + 1), t = s * s;
    floats series = s * (2 + t * (2.f / 3 + t * (2.f / 5 + t * (2.f / 7 + t * (2.f / 9)))));
    return series + __builtin_convertvector(n, floats) * 0.693147181f;
}

INLINE floats sigmoid(floats x) { return 1 / (1 + exponential(-x)); }
INLINE floats silu(floats x) { return x / (1 + exponential(-x)); }

INLINE floats hyperbolic_tangent(floats x) {
    floats t = x * x, series = x * (1 + t * (-1.f / 3 + t * (2.f / 15 + t * (-17.f / 315))));
    return choose(t < 0.04f, series, 1 - 2 / (exponential(2 * x) + 1));  // the quotient cancels near zero
}

INLINE floats capped(floats x, float limit) { return limit * hyperbolic_tangent(x * (1 / limit)); }

// The normal distribution's function, by formula 7.1.26 of Abramowitz and Stegun.
INLINE floats normal_share(floats x) {
    floats t = 1 / (1 + 0.3275911f * 0.707106781f * absolute(x));
    floats series = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
    floats tail = 0.5f * t * series * exponential(-0.5f * x * x);
    return choose(x < 0, tail, 1 - tail);
}

// activation(x) * up
INLINE floats activated(Activation activation, floats x, floats up) {
    switch (activation.kind) {
        case SILU: return silu(x) * up;
        case GELU: return x * sigmoid(1.595769122f * (x + 0.044715f * x * x * x)) * up;
        case EXACT_GELU: return x * normal_share(x) * up;
        case RELU: return larger(splat(0), x) * up;
        case SIGMOID: return sigmoid(x) * up;
        case TANH: return hyperbolic_tangent(x) * up;
        default: {
            floats limit = splat(activation.limit), gate = smaller(limit, x);
            return gate * sigmoid((float)activation.slope * gate) * (1 + larger(-limit, smaller(limit, up)));
        }
    }
}
