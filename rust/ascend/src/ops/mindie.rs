//! The two operators that MindIE-LLM's server calls on every chip. Each is one of CANN's kernels.

use mie_core::ops::mla_process::{CacheMode, MlaProcess, Projection};
use mie_core::ops::top_k_top_p::TopKTopP;
use mie_core::{DType, Result, Tensor};

use crate::entry::{Fractal, Launch, Scalar};
use crate::limit::{self};
use crate::plan::{Plan, in_place, strided};
use crate::refusal::limit;
use crate::view::View;

pub(super) fn mla_process(plan: &mut Plan, problem: &MlaProcess, outputs: &[View]) -> Result<()> {
    let (args, mode, [first, second]) = (&problem.args, problem.cache_mode, &problem.projections());
    let (input, tokens, heads) = (&args.input, args.input.size(0), args.wuk.size(0));
    limit::half_precision(input)?;
    limit::at_most(input, 0, "token count", 256)?;
    let fits = |hidden: usize| hidden.is_multiple_of(256) && (2048..=10240).contains(&hidden);
    limit::size(input, 1, "hidden size", "a multiple of 256 from 2048 to 10240", fits)?;
    limit::exactly(&args.gamma1, 0, "length", 1536)?;
    // CANN's manual starts at 16, and MindIE-LLM's own test has 8.
    limit::size(&args.wuk, 0, "head count", "8, 16, 32, 64 or 128", |heads| [8, 16, 32, 64, 128].contains(&heads))?;
    limit::exactly(&args.wuk, 1, "head size", 128)?;
    limit::size(&args.kv_cache, if mode == CacheMode::Plain { 1 } else { 2 }, "block size", 128, |size| size == 128)?;
    for weight in [&args.wdqkv, &args.wuq] {
        limit!(
            weight.rank() == 4,
            "{} is a plain matrix, but Ascend needs NZ order: use torch_npu.npu_format_cast(weight, 29)",
            weight.name()
        );
    }
    let (latent_cache, rope_cache) = (in_place(&args.kv_cache, false)?, in_place(&args.kv_cache_rope, false)?);
    if tokens == 0 {
        return Ok(());
    }
    let [gamma0, beta0, scale0, offset0, wdqkv, descale0, bias0] = projection(plan, first, input)?;
    let [gamma1, beta1, scale1, offset1, wuq, descale1, bias1] = projection(plan, second, input)?;
    let mut int8_scale = |scale: Option<Tensor>, length| match scale.filter(|_| mode == CacheMode::Int8Nz) {
        Some(scale) => like(plan, &scale, input),
        None => Ok(plan.filled(input.dtype(), &[length], 1)),
    };
    let (latent_scale, query_scale) = (int8_scale(args.ctkv_scale, 1)?, int8_scale(args.q_nope_scale, heads)?);
    let slots = match args.slotmapping.size(0) {
        0 => plan.filled(DType::I32, &[tokens], -1),
        _ => plan.pad(strided(&args.slotmapping)?, DType::I32, (0, tokens), -1),
    };
    let launch = Launch::MlaPreprocess {
        input: plan.contiguous(input)?,
        gamma0,
        beta0,
        scale0,
        offset0,
        wdqkv: Fractal(wdqkv),
        descale0,
        bias0,
        gamma1,
        beta1,
        scale1,
        offset1,
        wuq: Fractal(wuq),
        descale1,
        bias1,
        gamma2: like(plan, &args.gamma2, input)?,
        cos: like(plan, &args.cos, input)?,
        sin: like(plan, &args.sin, input)?,
        wuk: like(plan, &args.wuk, input)?,
        latent_cache,
        rope_cache,
        slots,
        latent_scale,
        query_scale,
        cache_mode: mode as i64,
        quant_mode: i64::from(first.calibration.is_none()),
        q_nope: outputs[0],
        latent_cache_out: latent_cache,
        q_rope: outputs[1],
        rope_cache_out: rope_cache,
    };
    plan.push(launch);
    Ok(())
}

fn like(plan: &mut Plan, tensor: &Tensor, other: &Tensor) -> Result<View> {
    limit::same_dtype(tensor, other)?;
    plan.contiguous(tensor)
}

/// In the kernel's order. It wants a calibration even in the mode that reads none.
fn projection(plan: &mut Plan, own: &Projection, input: &Tensor) -> Result<[View; 7]> {
    let (descale, dtype) = (&own.descale, input.dtype());
    let wanted = if dtype == DType::Bf16 { DType::F32 } else { DType::I64 };
    limit!(
        descale.dtype() == wanted,
        "{} has dtype {}, but Ascend needs {wanted} with the {dtype} of input",
        descale.name(),
        descale.dtype()
    );
    let [scale, offset, bias] = match &own.calibration {
        Some(given) => [
            like(plan, &given.scale.narrow(0, 0..1), input)?,
            plan.contiguous(&given.offset.narrow(0, 0..1))?,
            plan.contiguous(&given.bias)?,
        ],
        None => [plan.filled(dtype, &[1], 1), plan.zeros(DType::I8, &[1]), plan.zeros(DType::I32, descale.shape())],
    };
    let (gamma, beta) = (like(plan, &own.gamma, input)?, like(plan, &own.beta, input)?);
    Ok([gamma, beta, scale, offset, plan.contiguous(&own.weight.unsqueeze(0))?, plan.contiguous(descale)?, bias])
}

pub(super) fn top_k_top_p(plan: &mut Plan, TopKTopP { args }: &TopKTopP) -> Result<()> {
    let (target, strides) = (View::of(&args.out), args.out.strides());
    limit!(
        target.strides.iter().all(|&stride| stride >= 0),
        "out has strides {strides:?}, but Ascend takes no negative ones"
    );
    let (logits, p) = (plan.contiguous(&args.logits)?, args.p.map(|p| like(plan, &p, &args.logits)).transpose()?);
    let k = args.k.map(|k| plan.contiguous(&k)).transpose()?.map(|source| {
        if source.dtype == DType::I32 {
            return source;
        }
        // A cast alone could wrap "no limit" round to a small k.
        let (target, most) = (plan.scratch(source.dtype, &source.shape), Scalar::Int(logits.shape[1] as i64));
        plan.push(Launch::Clamp { source, least: Scalar::Int(0), most, target });
        plan.stage(target, DType::I32)
    });
    let out = if target.is_contiguous() { target } else { plan.scratch(target.dtype, &target.shape) };
    plan.push(Launch::TopKTopP { logits, p, k, out });
    if out != target {
        plan.copy(out, target);
    }
    Ok(())
}
