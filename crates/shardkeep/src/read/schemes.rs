//! Tells what a quantised weight's scale means, from names, shapes, dtypes and the model's config.
//!
//! Libraries differ in all of those, and a wrong reading gives plausible numbers. So whatever is not
//! known here to be a plain product, with blocks that are beyond doubt, is refused.

use shardkeep_array::{DType, Dims};
use shardkeep_format::model_config::ModelConfig;
use shardkeep_format::printable;

use super::Format;
use super::contents::Contents;
use super::formula::{Formula, Operand, PACKED_GROUP, Packing, Scaled, Term};
use super::scales::{Quantised, Scale, ScaleLeaf};

/// The values of `quant_method` whose weights are plain products.
const METHODS: [&str; 7] =
    ["fp8", "mxfp8", "mxfp4", "fbgemm_fp8", "compressed-tensors", "modelopt", "quanto"];
/// The ends of the names of a weight and of the scale that it is multiplied with.
const PRODUCTS: [(&str, &str); 12] = [
    ("", "_scale"),
    ("", "_scale_inv"),
    ("", "_scales"),
    ("_q", "_scale"),
    ("weight", "scale"),
    ("weight", "scales"),
    ("weight", "scale_inv"),
    ("weight", "scale_weight"),
    ("weight", "qscale_weight"),
    ("qweight", "weight_scale"),
    ("qvalue", "scale"),
    ("_data", "_scale"),
];
/// How the names of Keras's int8 weights end. It divides them by `NAME_scale`, where others multiply.
const KERAS_WEIGHTS: [&str; 2] = ["kernel", "embeddings"];
/// As [`PRODUCTS`], for MXFP4. The result's name lacks the first.
const PACKED: [(&str, &str); 2] = [("_blocks", "_scales"), ("_packed", "_scale")];
/// The block of the scheme whose scales are called `scale_inv`, unless a config has another.
const DEEPSEEK_BLOCK: [usize; 2] = [128, 128];
const ELEMENTS: [DType; 6] = [
    DType::Int8,
    DType::Float8E4M3,
    DType::Float8E4M3Fn,
    DType::Float8E4M3Fnuz,
    DType::Float8E5M2,
    DType::Float8E5M2Fnuz,
];

/// How one weight is dequantised.
pub(crate) struct Scheme {
    pub shape: Dims,
    pub formula: Formula,
    pub scale: Scale,
    /// What the result's name loses at its end.
    pub suffix: &'static str,
}

/// The error says why the weight cannot be dequantised.
pub(super) fn recognise(
    contents: &Contents,
    array: usize,
    found: &Quantised,
    config: &ModelConfig,
) -> Result<Scheme, String> {
    let arrays = &contents.arrays;
    let scale = only_scale(found, config)?;
    let weight = Operand::new(0, array, &arrays[array]);
    let scale_name = scale.dotted.strip_suffix(".0").unwrap_or(&scale.dotted);
    let has_names = |(of_weight, of_scale): &(&str, &str)| {
        let stem = found.name.strip_suffix(of_weight);
        stem.is_some() && stem == scale_name.strip_suffix(of_scale)
    };
    let scales = match scale.leaf {
        ScaleLeaf::Array(number) if arrays[number].as_unreadable().is_none() => {
            Ok(Operand::new(0, number, &arrays[number]))
        }
        ScaleLeaf::Array(_) => return Err("its scale cannot be read".into()),
        ScaleLeaf::Number(number) => Err(number),
    };
    let scheme = |shape, formula, suffix| Scheme { shape, formula, scale: scale.clone(), suffix };
    if let (Some((suffix, _)), Ok(scales)) = (PACKED.into_iter().find(has_names), &scales) {
        let (shape, term) = packed(weight, scales.clone(), config)?;
        return Ok(scheme(shape, Formula::of(1.0, Term::Scaled(term)), suffix));
    }
    if !PRODUCTS.iter().any(has_names) {
        return Err("a scale of that name is not known to be a factor".into());
    }
    if !ELEMENTS.contains(&weight.dtype) {
        return Err("it is not in fp8, int8 or MXFP4".into());
    }
    let is_of_keras = KERAS_WEIGHTS.iter().any(|end| found.name.ends_with(end));
    if weight.dtype == DType::Int8 && is_of_keras && has_names(&("", "_scale")) {
        return Err("Keras divides by a scale of that name, and others multiply".into());
    }
    let shape = weight.shape.clone();
    let scales = match scales {
        Ok(scales) => scales,
        Err(number) => return Ok(scheme(shape, Formula::of(number, Term::Stored(weight)), "")),
    };
    let is_of_fp8_model = config.quant_method.as_ref().is_some_and(|name| name.contains("fp"));
    if weight.dtype == DType::Int8 && (is_exponent(scales.dtype) || is_of_fp8_model) {
        return Err("each of its bytes may hold two numbers".into());
    }
    if !scales.dtype.is_float() && !is_exponent(scales.dtype) {
        return Err(format!("its scale is {}", scales.dtype));
    }
    // Only PyTorch's linear layers are known to keep a `weight` as (out, in).
    let is_of_pytorch = contents.format == Format::PyTorch
        || !config.model_type.is_empty()
        || config.quant_method.is_some();
    let has_rows_first =
        is_of_pytorch && !config.has_conv1d_layers() && found.name.ends_with("weight");
    let implied = scale_name.ends_with("scale_inv").then_some(&DEEPSEEK_BLOCK);
    let blocks = blocks(&shape, &scales.shape, has_rows_first, implied, config)?;
    let term = Scaled { weight, packing: None, scale: scales, blocks };
    Ok(scheme(shape, Formula::of(1.0, Term::Scaled(term)), ""))
}

fn only_scale<'a>(found: &'a Quantised, config: &ModelConfig) -> Result<&'a Scale, String> {
    if let Some(method) = config.quant_method.as_deref().filter(|name| !METHODS.contains(name)) {
        return Err(format!("config.json has the quant_method {}", printable(method)));
    }
    if config.has_transforms {
        return Err("config.json has a transform_config".into());
    }
    if let Some(other) = &found.correction {
        return Err(format!("it also depends on {other}"));
    }
    match &found.scales[..] {
        [scale] => Ok(scale),
        _ => Err("it has several scales".into()),
    }
}

fn is_exponent(dtype: DType) -> bool {
    matches!(dtype, DType::UInt8 | DType::Float8E8M0Fnu)
}

fn packed(weight: Operand, scale: Operand, config: &ModelConfig) -> Result<(Dims, Scaled), String> {
    let unknown = || Err("it is packed, and not as MXFP4 is".into());
    let Some((&groups, leading)) = scale.shape.split_last() else { return unknown() };
    let has_group_axis = match weight.shape.strip_prefix(leading) {
        Some(&[count, bytes]) if (count, bytes) == (groups, PACKED_GROUP / 2) => true,
        Some(&[bytes]) if groups.checked_mul(PACKED_GROUP / 2) == Some(bytes) => false,
        _ => return unknown(),
    };
    if weight.dtype != DType::UInt8 || !is_exponent(scale.dtype) {
        return unknown();
    }
    // transformers has gpt-oss's experts as (expert, in, out) unless they are quantised.
    let is_transposed = config.model_type == "gpt_oss" && has_group_axis && leading.len() == 2;
    let packing = Packing { has_group_axis, is_transposed };
    let shape = packing.reorder([leading, &[groups.saturating_mul(PACKED_GROUP)]].concat());
    let lengths = leading.iter().map(|_| 1).chain([PACKED_GROUP]);
    let axes = packing.reorder((0..shape.len()).collect());
    let blocks = axes.into_iter().zip(lengths).map(Some).collect();
    Ok((shape.into(), Scaled { weight, packing: Some(packing), scale, blocks }))
}

/// As [`Scaled::blocks`]. The scale's name may have `implied` a block.
fn blocks(
    shape: &[usize],
    counts: &[usize],
    has_rows_first: bool,
    implied: Option<&[usize; 2]>,
    config: &ModelConfig,
) -> Result<Vec<Option<(usize, usize)>>, String> {
    if counts.iter().all(|&count| count == 1) {
        return Ok(vec![None; counts.len()]);
    }
    let shapes = format!("the shapes {shape:?} and {counts:?}");
    let Some(spare) = shape.len().checked_sub(counts.len()) else {
        return Err(format!("{shapes} do not fit"));
    };
    let mut readings = Vec::new();
    if spare > 0 {
        // Such a scale follows some of the weight's axes, in order. There is one way to choose them
        // if the earliest that fit are also the latest.
        readings.extend(follow(shape.iter().enumerate(), counts.iter()));
        if !has_rows_first || counts.contains(&1) {
            let latest = follow(shape.iter().enumerate().rev(), counts.iter().rev());
            readings.extend(latest.map(|axes| axes.into_iter().rev().collect()));
        }
    } else {
        let infer = if config.blocks.is_empty() { usual_length } else { only_length };
        let stated = config.blocks.iter().chain(implied.filter(|_| config.blocks.is_empty()));
        readings.extend(stated.filter_map(|block| tile(shape, counts, Some(block), only_length)));
        if readings.is_empty() {
            readings.extend(tile(shape, counts, None, infer));
        }
    }
    readings.dedup();
    match (readings.pop(), readings.is_empty()) {
        (Some(only), true) => Ok(only),
        _ if spare > 0 => Err(format!("{shapes} do not say which axes the scale follows")),
        _ => Err(format!(
            "{shapes} do not give the size of a block, and neither does weight_block_size in the \
             quantization_config of a config.json beside it"
        )),
    }
}

/// Gives each of `counts` the next of the weight's `axes` that it fits, with blocks of one element.
fn follow<'a>(
    mut axes: impl Iterator<Item = (usize, &'a usize)>,
    counts: impl Iterator<Item = &'a usize>,
) -> Option<Vec<Option<(usize, usize)>>> {
    let block = |&count: &usize| {
        let (axis, _) = axes.find(|&(_, &length)| count == 1 || count == length)?;
        Some((count != 1).then_some((axis, 1)))
    };
    counts.map(block).collect()
}

/// Blocks of the `stated` size on the last two axes, and of the size that `infer` finds on the
/// others. `None` unless there are then `counts` of them.
fn tile(
    shape: &[usize],
    counts: &[usize],
    stated: Option<&[usize; 2]>,
    infer: fn(usize, usize) -> Option<usize>,
) -> Option<Vec<Option<(usize, usize)>>> {
    let block = |(axis, (&n, &count)): (usize, (&usize, &usize))| {
        let given = stated.and_then(|stated| stated.get((axis + 2).checked_sub(shape.len())?));
        let length = given.copied().or_else(|| infer(n, count))?;
        (n.div_ceil(length) == count).then_some((count != 1).then_some((axis, length)))
    };
    shape.iter().zip(counts).enumerate().map(block).collect()
}

/// The length that cuts `n` elements into `count` blocks, if no other does.
fn only_length(n: usize, count: usize) -> Option<usize> {
    let least = n.div_ceil(count.max(1)).max(1);
    (count <= 1 || n.div_ceil(least + 1) != count).then_some(least)
}

/// As [`only_length`], among those that quantisers choose: powers of two, and divisors of `n`.
fn usual_length(n: usize, count: usize) -> Option<usize> {
    only_length(n, count).or_else(|| {
        let divisor = Some(n / count).filter(|length| length * count == n);
        let power = n.div_ceil(count).checked_next_power_of_two();
        let power = power.filter(|&length| n.div_ceil(length) == count);
        if divisor == power { power } else { divisor.xor(power) }
    })
}
