"""Prints `target/elementary/polynomials.py`. It needs mpmath, which the tests do not.

Each polynomial is the shortest weighted least-squares fit on Chebyshev nodes, which is close to
the minimax one, whose share of the result's relative error is below the type's tolerance.
"""

import mpmath as mp
import numpy as np

mp.mp.dps = 60
NODES = 90
TOLERANCES = {"F32": 2e-8, "F64": 2e-17}


def of_square(function):
    return lambda z: function(mp.sqrt(z))


def fits(dtype):
    """The meaning, function, interval and weight of each polynomial."""
    quarter = (mp.pi / 4 * 1.001) ** 2
    return {
        "EXP": (
            "(exp(r) - 1 - r) / r**2, for |r| <= log(2) / 2",
            lambda r: (mp.expm1(r) - r) / r**2,
            (-0.3467, 0.3467),
            lambda r: r**2 / mp.exp(r),
        ),
        "LOG": (
            "(2 atanh(s) / s - 2) / s**2, in s**2, for |s| <= 3 - sqrt(8)",
            of_square(lambda s: (2 * mp.atanh(s) / s - 2) / s**2),
            (0, 0.0295),
            lambda z: z * (20 if dtype == "F64" else 0.5),  # a power magnifies f64's error
        ),
        "TANH": (
            "(tanh(x) / x - 1) / x**2, in x**2, for |x| <= 5/8",
            of_square(lambda x: (mp.tanh(x) / x - 1) / x**2),
            (0, 0.625**2),
            lambda z: z,
        ),
        "ERF": (
            "erf(x) / x - 1, in x**2, for |x| <= 1",
            of_square(lambda x: mp.erf(x) / x - 1),
            (0, 1),
            lambda z: 1,
        ),
        "LOG_ERFC": (
            "log(erfc(1 + t)), for t from 0 to 3 in f32 and to 5 in f64",
            lambda t: mp.log(mp.erfc(1 + t)),
            (0, 3 if dtype == "F32" else 5),
            lambda t: mp.erfc(1 + t) + 10 * TOLERANCES[dtype],
        ),
        "SIN": (
            "(sin(r) / r - 1) / r**2, in r**2, for |r| <= pi / 4",
            of_square(lambda r: (mp.sin(r) / r - 1) / r**2),
            (0, quarter),
            lambda z: z,
        ),
        "COS": (
            "(cos(r) - 1) / r**2, in r**2, for |r| <= pi / 4",
            of_square(lambda r: (mp.cos(r) - 1) / r**2),
            (0, quarter),
            lambda z: z,
        ),
    }


def fit(function, interval, weight, tolerance):
    low, high = interval
    angles = (mp.pi * (index + 0.5) / NODES for index in range(NODES))
    points = [low + (high - low) * (1 + mp.cos(angle)) / 2 for angle in angles]
    wanted = mp.matrix([weight(x) * function(x) for x in points])
    for count in range(2, 30):
        powers = mp.matrix([[weight(x) * x**k for k in range(count)] for x in points])
        coefficients = mp.lu_solve(powers.T * powers, powers.T * wanted)
        if mp.norm(powers * coefficients - wanted, mp.inf) < tolerance:
            return [float(coefficient) for coefficient in coefficients]
    raise ArithmeticError("no polynomial is close enough")


def main():
    print(
        '"""Coefficients, lowest power first, as `tests/target/fit_polynomials.py` finds them."""'
    )
    print("\nfrom fusewright.core.dtypes import DType")
    for name, (meaning, *_) in fits("F32").items():
        print(f"\n# {meaning}\n{name} = {{")
        for dtype, tolerance in TOLERANCES.items():
            rounded = np.float32 if dtype == "F32" else np.float64
            coefficients = fit(*fits(dtype)[name][1:], tolerance)
            print(f"    DType.{dtype}: ({', '.join(str(rounded(c)) for c in coefficients)}),")
        print("}")


if __name__ == "__main__":
    main()
