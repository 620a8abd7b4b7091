//! Every operation, on every instruction set that this CPU has, against scalar arithmetic.

use half::{bf16, f16};

use crate::{Bundle, F8_SHORTFALL, Isa, MAX_LANES, Simd, Vector, dispatch, dispatch_pairs, exp, ln};

macro_rules! on_every_isa {
    ($($check:ident),+) => {
        mod on_every_isa {
            use super::*;
            $(
                #[test]
                fn $check() {
                    Isa::available().for_each(|isa| {
                        use super::$check as check;
                        dispatch!(isa, check())
                    });
                }
            )+
        }
    };
}
on_every_isa!(
    arithmetic,
    comparisons,
    transposition,
    widening,
    widening_e4m3,
    narrowing,
    narrowing_e4m3,
    exponential,
    logistic
);

#[inline(always)]
fn lanes<S: Simd>(vector: S::V) -> Vec<f32> {
    let mut values = vec![0.0; S::LANES];
    vector.store(&mut values);
    values
}

fn ramp(first: f32, step: f32) -> [f32; MAX_LANES] {
    std::array::from_fn(|at| first + step * at as f32)
}

fn assert_same(ours: f32, wanted: f32) {
    assert!(ours.to_bits() == wanted.to_bits() || (ours.is_nan() && wanted.is_nan()), "{ours:e} is not {wanted:e}");
}

#[inline(always)]
fn arithmetic<S: Simd>(simd: S) {
    let (a, b) = (ramp(-2.0, 1.0), ramp(4.5, -2.0));
    let (x, y) = (simd.load(&a), simd.load(&b));
    let each = |rule: fn(f32, f32) -> f32| (0..S::LANES).map(|at| rule(a[at], b[at])).collect::<Vec<_>>();
    assert_eq!(lanes::<S>(x + y), each(|a, b| a + b));
    assert_eq!(lanes::<S>(x - y), each(|a, b| a - b));
    assert_eq!(lanes::<S>(x * y), each(|a, b| a * b));
    assert_eq!(lanes::<S>(x / y), each(|a, b| a / b));
    assert_eq!(lanes::<S>(x.mul_add(y, x)), each(|a, b| a * b + a));
    assert_eq!(lanes::<S>(x.max(y)), each(f32::max));
    assert_eq!(lanes::<S>(y.abs()), each(|_, b| b.abs()));
    assert_eq!(lanes::<S>(x.if_less(y, x, y)), each(f32::min));
    assert_eq!(y.sum(), b[..S::LANES].iter().sum::<f32>());
    let sums = simd.sum_each(crate::inlined!(|at| y * simd.splat(a[at])));
    assert_eq!(lanes::<S>(sums), lanes::<S>(x * simd.splat(y.sum())));
}

#[inline(always)]
fn comparisons<S: Simd>(simd: S) {
    let (zero, one, nan) = (simd.splat(0.0), simd.splat(1.0), simd.splat(f32::NAN));
    assert!(lanes::<S>(zero.max(nan)).iter().all(|lane| lane.is_nan()));
    assert_eq!(nan.if_less(one, one, zero).sum(), 0.0);
    assert_eq!(zero.less_bits(nan) | zero.less_bits(zero), 0);
    for bits in [0x0001u16, 0x8000, 0x5a3c, 0xa5c3, 0xffff] {
        let kept = one.keep_lanes(bits);
        assert_eq!(lanes::<S>(kept), (0..S::LANES).map(|at| f32::from(bits >> at & 1)).collect::<Vec<_>>());
        assert_eq!(zero.less_bits(kept), bits & (u16::MAX >> (16 - S::LANES)));
    }
    assert_eq!(nan.keep_lanes(0).sum(), 0.0);
}

#[inline(always)]
fn transposition<S: Simd>(simd: S) {
    let mut columns = vec![Vec::new(); S::LANES];
    simd.transpose(|row| simd.load(&ramp(100.0 * row as f32, 1.0)), |at, column| columns[at] = lanes::<S>(column));
    for (at, column) in columns.iter().enumerate() {
        assert_eq!(column, &ramp(at as f32, 100.0)[..S::LANES]);
    }
}

#[inline(always)]
fn widening<S: Simd>(simd: S) {
    let all: Vec<u16> = (0..=u16::MAX).collect();
    for bits in all.chunks(S::LANES) {
        let (from_bf16, from_f16) = (lanes::<S>(simd.load_bf16(bits)), lanes::<S>(simd.load_f16(bits)));
        for at in 0..S::LANES {
            assert_same(from_bf16[at], bf16::from_bits(bits[at]).to_f32());
            assert_same(from_f16[at], f16::from_bits(bits[at]).to_f32());
        }
    }
}

#[inline(always)]
fn widening_e4m3<S: Simd>(simd: S) {
    let all: Vec<u8> = (0..=u8::MAX).collect();
    for bits in all.chunks(2 * S::LANES) {
        for (&byte, ours) in bits.iter().zip(simd.load_f8(bits).map(lanes::<S>).concat()) {
            let magnitude = match (i32::from(byte >> 3 & 15), f32::from(byte & 7)) {
                (15, 7.0) => f32::NAN,
                (0, fraction) => fraction / 512.0,
                (exponent, fraction) => (8.0 + fraction) * 2f32.powi(exponent - 10),
            };
            assert_same(ours * F8_SHORTFALL, if byte < 128 { magnitude } else { -magnitude });
        }
    }
}

#[inline(always)]
fn narrowing<S: Simd>(simd: S) {
    // Low halves at and beside the ties of both formats.
    let lows = [
        0, 1, 0xfff, 0x1000, 0x1001, 0x2000, 0x3000, 0x4000, 0x7fff, 0x8000, 0x8001, 0xc000, 0xefff, 0xf000, 0xfffe,
        0xffff,
    ];
    for high in (0..=0xffffu32).step_by(7).chain([0x477f, 0x7f7f, 0x7f80, 0x7fff, 0x8000, 0xff80, 0xffff]) {
        for values in lows.map(|low| f32::from_bits(high << 16 | low)).chunks(S::LANES) {
            let (mut as_bf16, mut as_f16) = ([0; MAX_LANES], [0; MAX_LANES]);
            simd.load(values).store_bf16(&mut as_bf16);
            simd.load(values).store_f16(&mut as_f16);
            let (others, mut first, mut second) = (ramp(1.0, 1.0), [0; 2 * MAX_LANES], [0; 2 * MAX_LANES]);
            simd.load(values).store_two_bf16(simd.load(&others), &mut first);
            simd.load(&others).store_two_bf16(simd.load(values), &mut second);
            let (mut evens, mut odds) = ([0; 2 * MAX_LANES], [0; 2 * MAX_LANES]);
            let computed = simd.load(values) * simd.splat(std::hint::black_box(1.0));
            computed.store_split_bf16(simd.load(&others), &mut evens);
            simd.load(&others).store_split_bf16(computed, &mut odds);
            let [even, odd] = simd.load_split_bf16(&evens).map(lanes::<S>);
            for (at, &value) in values.iter().enumerate() {
                assert_eq!(evens[2 * at], odds[2 * at + 1]);
                assert_same(even[at], bf16::from_f32(value).to_f32());
                assert_eq!([odd[at], bf16::from_bits(odds[2 * at]).to_f32()], [others[at]; 2]);
                assert_eq!([first[at], second[S::LANES + at]], [as_bf16[at]; 2]);
                assert_eq!([first[S::LANES + at], second[at]], [bf16::from_f32(others[at]).to_bits(); 2]);
                assert_same(bf16::from_bits(as_bf16[at]).to_f32(), bf16::from_f32(value).to_f32());
                assert_same(f16::from_bits(as_f16[at]).to_f32(), f16::from_f32(value).to_f32());
            }
        }
    }
}

#[inline(always)]
fn narrowing_e4m3<S: Simd>(simd: S) {
    let size = |code: u8| match (i32::from(code >> 3), f32::from(code & 7)) {
        (0, fraction) => fraction / 512.0,
        (exponent, fraction) => (8.0 + fraction) * 2f32.powi(exponent - 10),
    };
    let mut cases = vec![(1e-40, 0), (448.0, 126), (465.0, 126), (1e30, 126), (f32::INFINITY, 126)];
    for code in 0..126 {
        let tie = size(code).midpoint(size(code + 1));
        cases.extend([(size(code), code), (tie.next_down(), code), (tie, code + code % 2), (tie.next_up(), code + 1)]);
    }
    let (values, wanted): (Vec<f32>, Vec<u8>) =
        cases.into_iter().flat_map(|(value, code)| [(value, code), (-value, code | 0x80)]).unzip();
    for first in 0..33 {
        let mut ours = vec![0; values.len() - first];
        simd.narrow_f8(&values[first..], &mut ours);
        assert_eq!(ours, wanted[first..]);
    }
}

fn assert_within_ulps(ours: f32, exact: f64, ulps: f64) {
    let ulp = f64::from((exact as f32).next_up() - exact as f32);
    assert!((f64::from(ours) - exact).abs() <= ulps * ulp, "{ours:e} is not {exact:e}");
}

#[inline(always)]
fn exponential<S: Simd>(simd: S) {
    for step in 0..5000 {
        let x = ramp(step as f32 * -0.0174, -0.001);
        for (ours, x) in lanes::<S>(exp(simd.load(&x))).into_iter().zip(x) {
            assert_within_ulps(ours, f64::from(x).exp(), 3.0);
        }
    }
    for (x, wanted) in [(0.0, 1.0), (-88.0, 0.0), (-1e30, 0.0), (f32::NEG_INFINITY, 0.0), (f32::NAN, f32::NAN)] {
        assert_same(lanes::<S>(exp(simd.splat(x)))[0], wanted);
    }
    for x in [-3.0, 0.5, 20.0, 88.0, 89.0, 200.0, 1e30, f32::INFINITY, f32::NAN] {
        let ours = lanes::<S>(Bundle([simd.splat(x)]).exp_of_any().0[0])[0];
        if x <= 88.0 { assert_within_ulps(ours, f64::from(x).exp(), 3.0) } else { assert_same(ours, x.exp()) }
    }
}

#[inline(always)]
fn sigmoid<V: Vector>(x: V) -> (V, V) {
    let (gate, complement) = Bundle([x]).sigmoid();
    (gate.0[0], complement.0[0])
}

#[inline(always)]
fn logistic<S: Simd>(simd: S) {
    for step in -2000..2000 {
        let x = step as f32 * 0.0417;
        let (gate, complement) = sigmoid(simd.splat(x));
        let divisor = Bundle([simd.splat(x)]).above_sigmoid_floor().sigmoid_divisor().0[0];
        assert_within_ulps(lanes::<S>(divisor)[0], 1.0 + f64::from(-x).exp(), 4.0);
        assert_within_ulps(lanes::<S>(gate)[0], 1.0 / (1.0 + f64::from(-x).exp()), 6.0);
        assert_within_ulps(lanes::<S>(complement)[0], 1.0 / (1.0 + f64::from(x).exp()), 6.0);
    }
    for (x, wanted) in [(f32::INFINITY, 1.0), (f32::NEG_INFINITY, 0.0), (f32::NAN, f32::NAN)] {
        assert_same(lanes::<S>(sigmoid(simd.splat(x)).0)[0], wanted);
        assert_same(1.0 / lanes::<S>(Bundle([simd.splat(x)]).above_sigmoid_floor().sigmoid_divisor().0[0])[0], wanted);
    }
}

#[test]
fn the_logarithm_is_within_two_units() {
    let near_one = (0..4000).map(|step| 1f32.to_bits() - 2000 + step);
    for x in (f32::MIN_POSITIVE.to_bits()..=f32::MAX.to_bits()).step_by(997).chain(near_one).map(f32::from_bits) {
        assert_within_ulps(ln(x), f64::from(x).ln(), 2.0);
    }
    for x in [0.0, 1.0, f32::INFINITY, f32::NAN] {
        assert_same(ln(x), x.ln());
    }
}

#[test]
fn a_step_over_pairs_adds_both_products() {
    #[inline(always)]
    fn step<S: Simd>(simd: S, [left, right]: [[f32; 2]; 2], sum: f32) -> Vec<f32> {
        let pair = |[low, high]: [f32; 2]| simd.splat(f32::from_bits(low.to_bits() >> 16 | high.to_bits()));
        lanes::<S>(simd.dot_step(pair(left), pair(right), simd.splat(sum)))
    }
    // All eight bits of a bf16's significand, so that its square needs sixteen.
    let (full, infinity) = (255.0, f32::INFINITY);
    let cases = [
        ([[2.0, 3.0], [5.0, -7.0]], 0.5, -10.5),
        ([[full, full], [full, 1.0]], 0.25, 65280.25),
        ([[infinity, 1.0], [1.0, 1.0]], 0.0, infinity),
        ([[1.0, infinity], [1.0, 0.0]], 0.0, f32::NAN),
        ([[f32::NAN, 1.0], [1.0, 1.0]], 0.0, f32::NAN),
    ];
    for isa in Isa::available().filter(|isa| isa.has_pairs()) {
        for (operands, sum, wanted) in cases {
            dispatch_pairs!(isa, step(operands, sum)).into_iter().for_each(|ours| assert_same(ours, wanted));
        }
    }
}

#[test]
fn a_cap_gives_the_best_at_or_below_it() {
    assert_eq!(Isa::best_up_to(Some("AVX512BF16")).ok(), Isa::available().last());
    assert!(["avx512", "avx512bf16"].map(|cap| Isa::best_up_to(Some(cap))).contains(&Isa::best_up_to(None)));
    for isa in Isa::available() {
        assert_eq!(Isa::best_up_to(Some(isa.name())), Ok(isa));
    }
    assert!(Isa::best_up_to(Some("sse9")).is_err());
}

/// The emulated runs name their instruction set, since they would pass just as well on a lesser one.
#[test]
fn the_best_is_the_expected_one() {
    let best = Isa::best_up_to(std::env::var("MIE_OPS_MAX_ISA").ok().as_deref()).unwrap();
    match std::env::var("MIE_OPS_EXPECT_ISA") {
        Ok(expected) => assert_eq!(best.name(), expected),
        Err(_) => assert_ne!(Isa::best_up_to(None), Ok(Isa::Portable16(crate::Portable))),
    }
}
