//! The vendor's entry points: who provides each, on which chips, and with what prototype.

use std::ffi::CStr;

use mie_core::{DType, Result};

use crate::chip::Chip;
use crate::indexer_build::IndexerBuild;
use crate::refusal::limit;
use crate::view::View;

/// Whose prototype of a symbol we declare. A package may export one of CANN's too.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Provider {
    /// CANN itself.
    Stock,
    /// MindIE-LLM's package.
    Mindie,
    /// The package that MindSpeed calls.
    Mindspeed,
    /// MindIE-SD's package.
    Mindiesd,
    /// The packages of RecSDK and ops-rec.
    Rec,
}

impl Provider {
    /// The choice that selects its indexer.
    pub fn indexer_build(self) -> Option<IndexerBuild> {
        match self {
            Self::Stock => Some(IndexerBuild::Stock),
            Self::Mindie => Some(IndexerBuild::Mindie),
            Self::Mindspeed => Some(IndexerBuild::Mindspeed),
            Self::Mindiesd | Self::Rec => None,
        }
    }
}

/// An `aclScalar`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Scalar {
    Int(i64),
    Float(f64),
}

impl Scalar {
    pub const NAN: Self = Self::Float(f64::NAN);
}

/// An `aclTensor` whose elements may be narrower than any `DType`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Quantised {
    Bytes(View),
    /// e2m1, with the view's sizes and strides counted in nibbles.
    Nibbles(View),
}

/// An int8 `aclTensor` in `FRACTAL_NZ`, as a contiguous `[1, columns / 32, rows, 32]` whose rows are a multiple of 16.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Fractal(pub View);

/// An `aclTensorList` of one tensor.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct List(pub View);

pub(crate) type MaybeList = Option<List>;
/// An `aclTensor` that may be null.
pub(crate) type Maybe = Option<View>;
/// An `aclIntArray` that may be null.
pub(crate) type Ints = Option<Vec<i64>>;
pub(crate) type Text = &'static CStr;

const ANY: &[Chip] = &[Chip::First, Chip::A2, Chip::A3, Chip::A5];
const UNTIL_A3: &[Chip] = &[Chip::First, Chip::A2, Chip::A3];
const FROM_A2: &[Chip] = &[Chip::A2, Chip::A3, Chip::A5];
const A2_A3: &[Chip] = &[Chip::A2, Chip::A3];
const FROM_A3: &[Chip] = &[Chip::A3, Chip::A5];
const A5: &[Chip] = &[Chip::A5];
const A2: &[Chip] = &[Chip::A2];

/// `preTokens` and `nextTokens` without a band mask.
pub(crate) const NO_BAND: i64 = i64::MAX;
pub(crate) const NO_BAND_32: i64 = i32::MAX as i64;
/// The `cubeMathType` that does not narrow f32 inputs.
pub(crate) const KEEP_DTYPE: i8 = 0;

/// Declares the arguments of each `<symbol>GetWorkspaceSize` before the final two, in order. One in brackets always
/// has the value given there; the others are the fields of a [`Launch`].
macro_rules! entry_points {
    ($($name:ident = $symbol:literal from $provider:ident on $chips:ident (
        $($field:ident: $kind:ty, $([$fixed:ident: $fixed_kind:ty = $value:expr],)*)+
    ))+) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub(crate) enum Entry {
            $($name),+
        }

        impl Entry {
            pub const ALL: [Self; [$($symbol),+].len()] = [$(Self::$name),+];

            pub fn symbol(self) -> &'static str {
                match self { $(Self::$name => $symbol),+ }
            }

            pub fn provider(self) -> Provider {
                match self { $(Self::$name => Provider::$provider),+ }
            }

            fn chips(self) -> &'static [Chip] {
                match self { $(Self::$name => $chips),+ }
            }
        }

        #[derive(Debug, Clone, PartialEq)]
        #[expect(clippy::large_enum_variant, reason = "a plan holds a few, and a box would allocate for each")]
        pub(crate) enum Launch {
            $($name { $($field: $kind),+ }),+
        }

        impl Launch {
            pub fn entry(&self) -> Entry {
                match self { $(Self::$name { .. } => Entry::$name),+ }
            }
        }

        /// Hands every entry point's arguments to another macro. `cann` makes the C prototypes from them.
        macro_rules! with_arguments {
            ($declare:ident) => {
                $declare! { $($name($($field: $kind, $([$fixed: $fixed_kind = $value],)*)+))+ }
            };
        }
        pub(crate) use with_arguments;
    };
}

entry_points! {
    Zero = "aclnnInplaceZero" from Stock on ANY (target: View,)
    Fill = "aclnnInplaceFillScalar" from Stock on ANY (target: View, value: Scalar,)
    Copy = "aclnnInplaceCopy" from Stock on ANY (target: View, source: View,)
    Cast = "aclnnCast" from Stock on ANY (source: View, dtype: DType, target: View,)
    Add = "aclnnAdd" from Stock on ANY (first: View, second: View, second_times: Scalar, target: View,)
    Quotient = "aclnnFloorDivides" from Stock on ANY (source: View, divisor: Scalar, target: View,)
    Remainder = "aclnnRemainderTensorScalar" from Stock on ANY (source: View, divisor: Scalar, target: View,)
    Clamp = "aclnnClamp" from Stock on ANY (source: View, least: Scalar, most: Scalar, target: View,)
    Differs = "aclnnNeTensor" from Stock on ANY (first: View, second: View, target: View,)
    FillWhere = "aclnnInplaceMaskedFillScalar" from Stock on ANY (target: View, mask: View, value: Scalar,)
    Negative = "aclnnLtScalar" from Stock on ANY (source: View, [bound: Scalar = Scalar::Int(0)], target: View,)
    Below = "aclnnLtTensor" from Stock on ANY (first: View, second: View, target: View,)
    AtLeast = "aclnnGeTensor" from Stock on ANY (first: View, second: View, target: View,)
    Any = "aclnnAny" from Stock on ANY (
        source: View, [axes: Ints = Some(vec![-1])], [keeps_axes: bool = true], target: View,
    )
    Count = "aclnnArange" from Stock on ANY (start: Scalar, end: Scalar, [step: Scalar = Scalar::Int(1)], target: View,)
    Sort = "aclnnSort" from Stock on ANY (
        source: View, [stable: bool = false], [axis: i64 = -1], [descending: bool = false], target: View, order: View,
    )
    Search = "aclnnSearchSorted" from Stock on ANY (
        sorted: View, values: View, [gives_int32: bool = true], [right: bool = false], [order: Maybe = None],
        target: View,
    )
    LookUp = "aclnnIndexSelect" from Stock on ANY (table: View, [axis: i64 = 0], places: View, target: View,)

    Indexer = "aclnnLightningIndexer" from Stock on FROM_A2 (
        query: View, key: View, weights: View, query_lengths: Maybe, key_lengths: Maybe, table: Maybe,
        query_layout: Text, key_layout: Text, count: i64, mode: i64,
        [pre_tokens: i64 = NO_BAND], [next_tokens: i64 = NO_BAND], return_values: bool, indices: View, values: View,
    )
    MindieIndexer = "aclnnLightningIndexer" from Mindie on A2 (
        query: View, key: View, weights: View, query_lengths: Maybe, key_lengths: Maybe, table: Maybe,
        query_layout: Text, key_layout: Text, count: i64, mode: i64, indices: View,
    )
    MindspeedIndexer = "aclnnLightningIndexer" from Mindspeed on A2_A3 (
        query: View, key: View, weights: View, query_lengths: Maybe, key_lengths: Maybe, table: Maybe,
        query_layout: Text, key_layout: Text, count: i64, mode: i64,
        [pre_tokens: i64 = NO_BAND], [next_tokens: i64 = NO_BAND], ratio: i64, return_values: bool,
        indices: View, values: View,
    )
    IndexerV2Metadata = "aclnnLightningIndexerV2Metadata" from Stock on FROM_A2 (
        query_offsets: Maybe, key_offsets: Maybe, query_lengths: Maybe, key_lengths: Maybe, residual: Maybe,
        heads: i64, [key_heads: i64 = 1], head_size: i64, count: i64, batch: i64, max_queries: i64, max_keys: i64,
        query_layout: Text, key_layout: Text, mode: i64, ratio: i64, metadata: View,
    )
    IndexerV2 = "aclnnLightningIndexerV2" from Stock on FROM_A2 (
        query: View, key: View, weights: View, query_offsets: Maybe, key_offsets: Maybe, query_lengths: Maybe,
        key_lengths: Maybe, residual: Maybe, table: Maybe, [index_offset: Maybe = None], metadata: View, count: i64,
        max_queries: i64, query_layout: Text, key_layout: Text, mode: i64, ratio: i64, return_values: i64,
        indices: View, values: View,
    )
    QuantIndexer = "aclnnQuantLightningIndexer" from Stock on FROM_A2 (
        query: View, key: View, weights: View, query_scale: View, key_scale: View, query_lengths: Maybe,
        key_lengths: Maybe, table: Maybe, [query_quant_mode: i64 = 0], [key_quant_mode: i64 = 0], query_layout: Text,
        key_layout: Text, count: i64, mode: i64, [pre_tokens: i64 = NO_BAND], [next_tokens: i64 = NO_BAND],
        indices: View,
    )
    QuantIndexerV2Metadata = "aclnnQuantLightningIndexerV2Metadata" from Stock on FROM_A2 (
        query_offsets: Maybe, key_offsets: Maybe, query_lengths: Maybe, key_lengths: Maybe, residual: Maybe,
        heads: i64, [key_heads: i64 = 1], head_size: i64, count: i64, quant_mode: i64, batch: i64, max_queries: i64,
        max_keys: i64, query_layout: Text, key_layout: Text, mode: i64, ratio: i64, metadata: View,
    )
    QuantIndexerV2 = "aclnnQuantLightningIndexerV2" from Stock on FROM_A2 (
        query: View, key: View, weights: View, query_scale: View, key_scale: View, query_offsets: Maybe,
        key_offsets: Maybe, query_lengths: Maybe, key_lengths: Maybe, residual: Maybe, table: Maybe,
        [index_offset: Maybe = None], metadata: View, count: i64, quant_mode: i64, max_queries: i64,
        query_layout: Text, key_layout: Text, mode: i64, ratio: i64, return_values: i64, indices: View, values: View,
    )
    IndexerGrad = "aclnnLightningIndexerGrad" from Stock on FROM_A2 (
        query: View, key: View, dy: View, indices: View, weights: View, query_lengths: Maybe, key_lengths: Maybe,
        [heads: i64 = 0], layout: Text, mode: i64, [pre_tokens: i64 = NO_BAND], [next_tokens: i64 = NO_BAND],
        deterministic: bool, dq: View, dk: View, dweights: View,
    )
    MindspeedIndexerGrad = "aclnnLightningIndexerGrad" from Mindspeed on A2_A3 (
        query: View, key: View, dy: View, indices: View, weights: View, query_lengths: Maybe, key_lengths: Maybe,
        [heads: i64 = 64], layout: Text, mode: i64, [pre_tokens: i64 = NO_BAND], [next_tokens: i64 = NO_BAND],
        deterministic: bool, ratio: i64, dq: View, dk: View, dweights: View,
    )

    SparseFlash = "aclnnSparseFlashAttention" from Stock on FROM_A2 (
        query: View, key: View, value: View, indices: View, table: Maybe, query_lengths: Maybe, key_lengths: Maybe,
        query_rope: View, key_rope: View, scale: f64, block: i64, query_layout: Text, key_layout: Text, mode: i64,
        [pre_tokens: i64 = NO_BAND], [next_tokens: i64 = NO_BAND], [attention_mode: i64 = 2], statistics: bool,
        out: View, max: View, sum: View,
    )
    SparseFlashV2 = "aclnnSparseFlashAttentionV2" from Stock on FROM_A2 (
        query: View, key: View, value: View, indices: View, table: Maybe, query_lengths: Maybe, key_lengths: Maybe,
        query_rope: View, key_rope: View, sinks: Maybe, scale: f64, block: i64, query_layout: Text,
        key_layout: Text, mode: i64, [pre_tokens: i64 = NO_BAND], [next_tokens: i64 = NO_BAND],
        [attention_mode: i64 = 2], statistics: bool, out: View, max: View, sum: View,
    )
    QuantSparseFlash = "aclnnKvQuantSparseFlashAttention" from Stock on FROM_A2 (
        query: View, key: View, value: View, indices: View, [key_scale: Maybe = None], [value_scale: Maybe = None],
        table: Maybe, query_lengths: Maybe, key_lengths: Maybe, scale: f64, [key_quant_mode: i64 = 2],
        [value_quant_mode: i64 = 2], block: i64, query_layout: Text, key_layout: Text, mode: i64,
        [pre_tokens: i64 = NO_BAND], [next_tokens: i64 = NO_BAND], [attention_mode: i64 = 2],
        [scales_in_rows: i64 = 1], [tile_size: i64 = 128], [rope_size: i64 = 64], out: View,
    )
    VllmQuantSparseFlash = "aclnnKvQuantSparseFlashAttention" from Stock on FROM_A2 (
        query: View, key: View, value: View, indices: View, [key_scale: Maybe = None], [value_scale: Maybe = None],
        table: Maybe, query_lengths: Maybe, key_lengths: Maybe, scale: f64, [key_quant_mode: i64 = 2],
        [value_quant_mode: i64 = 2], block: i64, query_layout: Text, key_layout: Text, mode: i64,
        [pre_tokens: i64 = NO_BAND], [next_tokens: i64 = NO_BAND], [attention_mode: i64 = 2],
        [scales_in_rows: i64 = 1], [tile_size: i64 = 128], [rope_size: i64 = 64], [statistics: bool = false],
        out: View, max: View, sum: View,
    )
    QuantSparseFlashV2 = "aclnnKvQuantSparseFlashAttentionV2" from Stock on A5 (
        query: View, key: View, value: View, indices: View, [key_scale: Maybe = None], [value_scale: Maybe = None],
        table: Maybe, query_lengths: Maybe, key_lengths: Maybe, sinks: Maybe, scale: f64, [key_quant_mode: i64 = 2],
        [value_quant_mode: i64 = 2], block: i64, query_layout: Text, key_layout: Text, mode: i64,
        [pre_tokens: i64 = NO_BAND], [next_tokens: i64 = NO_BAND], [attention_mode: i64 = 2],
        [scales_in_rows: i64 = 1], [tile_size: i64 = 128], [rope_size: i64 = 64], out: View,
    )
    WindowMetadata = "aclnnSparseFlashMlaMetadata" from Stock on FROM_A2 (
        query_offsets: View, [offsets: Maybe = None], [cmp_offsets: Maybe = None], [query_lengths: Maybe = None],
        lengths: View, cmp_lengths: Maybe, cmp_residual: Maybe, [top_k_lengths: Maybe = None],
        [cmp_top_k_lengths: Maybe = None], heads: i64, [key_heads: i64 = 1], head_size: i64, batch: i64,
        max_queries: i64, max_keys: i64, max_cmp_keys: i64, [top_k: i64 = 0], cmp_top_k: i64, cmp_ratio: i64,
        [mask_mode: i64 = 4], cmp_mask_mode: i64, window_left: i64, [window_right: i64 = 0],
        [query_layout: Text = c"TND"], [key_layout: Text = c"PA_BBND"], [has_cache: bool = true],
        has_cmp_cache: bool, metadata: View,
    )
    Window = "aclnnSparseFlashMla" from Stock on FROM_A2 (
        query: View, cache: View, cmp_cache: Maybe, [indices: Maybe = None], cmp_indices: Maybe, table: View,
        cmp_table: Maybe, query_offsets: View, [offsets: Maybe = None], [cmp_offsets: Maybe = None],
        [query_lengths: Maybe = None], lengths: View, cmp_lengths: Maybe, cmp_residual: Maybe,
        [top_k_lengths: Maybe = None], [cmp_top_k_lengths: Maybe = None], sinks: View, metadata: View, scale: f64,
        cmp_ratio: i64, [mask_mode: i64 = 4], cmp_mask_mode: i64, window_left: i64, [window_right: i64 = 0],
        [query_layout: Text = c"TND"], [key_layout: Text = c"PA_BBND"], [top_k_value_mode: i64 = 1],
        [return_lse: bool = false], out: View, [lse: Maybe = None],
    )
    QuantWindowMetadata = "aclnnMixedQuantSparseFlashMlaMetadata" from Stock on A5 (
        query_offsets: View, [offsets: Maybe = None], [cmp_offsets: Maybe = None], [query_lengths: Maybe = None],
        lengths: View, cmp_lengths: Maybe, cmp_residual: Maybe, [top_k_lengths: Maybe = None],
        [cmp_top_k_lengths: Maybe = None], heads: i64, [key_heads: i64 = 1], head_size: i64, quant_mode: i64,
        batch: i64, max_queries: i64, max_keys: i64, max_cmp_keys: i64, [top_k: i64 = 0], cmp_top_k: i64,
        [rope_size: i64 = 64], cmp_ratio: i64, [mask_mode: i64 = 4], cmp_mask_mode: i64, window_left: i64,
        [window_right: i64 = 0], [query_layout: Text = c"TND"], [key_layout: Text = c"PA_BBND"],
        [has_cache: bool = true], has_cmp_cache: bool, metadata: View,
    )
    QuantWindow = "aclnnMixedQuantSparseFlashMla" from Stock on A5 (
        query: View, cache: View, cmp_cache: Maybe, [indices: Maybe = None], cmp_indices: Maybe, table: View,
        cmp_table: Maybe, query_offsets: View, [offsets: Maybe = None], [cmp_offsets: Maybe = None],
        [query_lengths: Maybe = None], lengths: View, cmp_lengths: Maybe, cmp_residual: Maybe,
        [top_k_lengths: Maybe = None], [cmp_top_k_lengths: Maybe = None], sinks: View, metadata: View,
        quant_mode: i64, [rope_size: i64 = 64], scale: f64, cmp_ratio: i64, [mask_mode: i64 = 4], cmp_mask_mode: i64,
        window_left: i64, [window_right: i64 = 0], [query_layout: Text = c"TND"], [key_layout: Text = c"PA_BBND"],
        [top_k_value_mode: i64 = 1], [return_lse: bool = false], out: View, [lse: Maybe = None],
    )

    Rotary = "aclnnRotaryPositionEmbedding" from Stock on FROM_A2 (x: View, cos: View, sin: View, mode: i64, out: View,)
    LatentWrite = "aclnnKvRmsNormRopeCache" from Stock on FROM_A2 (
        x: View, gamma: View, cos: View, sin: View, slots: View, rope_cache: View, latent_cache: View,
        [rope_scale: Maybe = None], [latent_scale: Maybe = None], [rope_offset: Maybe = None],
        [latent_offset: Maybe = None], epsilon: f64, [cache_mode: Text = c"PA"], [returns_rows: bool = false],
        rope_out: View, latent_out: View,
    )
    Compressor = "aclnnCompressor" from Stock on FROM_A3 (
        x: View, wkv: View, wgate: View, state: View, ape: View, table: View, offsets: Maybe, lengths: Maybe,
        starts: Maybe, ratio: i64, coff: i64, [cache_mode: i64 = 1], page_stride: i64, [for_gradient: bool = false],
        out: View, scores: View, kv: View,
    )
    EarlyCompressor = "aclnnCompressor" from Stock on FROM_A3 (
        x: View, wkv: View, wgate: View, state: View, ape: View, table: View, offsets: Maybe, lengths: Maybe,
        starts: Maybe, ratio: i64, coff: i64, [cache_mode: i64 = 1], page_stride: i64, out: View,
    )

    Matmul = "aclnnMatmul" from Stock on FROM_A2 (x: View, weight: View, out: View, [math: i8 = KEEP_DTYPE],)
    Addmm = "aclnnAddmm" from Stock on FROM_A2 (
        bias: View, x: View, weight: View, [beta: Scalar = Scalar::Int(1)], [alpha: Scalar = Scalar::Int(1)],
        out: View, [math: i8 = KEEP_DTYPE],
    )
    QuantMatmul = "aclnnWeightQuantBatchMatmulV2" from Stock on FROM_A2 (
        x: View, weight: Quantised, scale: View, [offset: Maybe = None], [out_scale: Maybe = None],
        [out_offset: Maybe = None], bias: Maybe, group: i32, out: View,
    )
    Route = "aclnnMoeInitRoutingV3" from Stock on FROM_A2 (
        x: View, ids: View, [scale: Maybe = None], [offset: Maybe = None], rows: i64, [capacity: i64 = 0],
        experts: i64, [drop_mode: i64 = 0], [counts_type: i64 = 1], [gives_counts: bool = true],
        [quant_mode: i64 = -1], range: Ints, [places_type: i64 = 0], sorted: View, places: View, counts: View,
        sorted_scale: View,
    )
    GroupedV4 = "aclnnGroupedMatmulV4" from Stock on FROM_A2 (
        x: List, weight: List, bias: MaybeList, [scale: MaybeList = None], [offset: MaybeList = None],
        weight_scale: MaybeList, weight_offset: MaybeList, [token_scale: MaybeList = None], counts: View,
        [activation_input: MaybeList = None], [activation_scale: MaybeList = None],
        [activation_offset: MaybeList = None], [split_item: i64 = 3], [group_type: i64 = 0], [list_type: i64 = 1],
        [activation: i64 = 0], out: List, [features: MaybeList = None], [out_scale: MaybeList = None],
    )
    GroupedV5 = "aclnnGroupedMatmulV5" from Stock on FROM_A2 (
        x: List, weight: List, bias: MaybeList, [scale: MaybeList = None], [offset: MaybeList = None],
        weight_scale: MaybeList, weight_offset: MaybeList, [token_scale: MaybeList = None], counts: View,
        [activation_input: MaybeList = None], [activation_scale: MaybeList = None],
        [activation_offset: MaybeList = None], [split_item: i64 = 3], [group_type: i64 = 0], [list_type: i64 = 1],
        [activation: i64 = 0], [tuning: Ints = Some(Vec::new())], out: List, [features: MaybeList = None],
        [out_scale: MaybeList = None],
    )
    Swiglu = "aclnnSwiGlu" from Stock on FROM_A2 (x: View, [axis: i64 = -1], out: View,)
    ClippedSwiglu = "aclnnClippedSwiglu" from Stock on FROM_A2 (
        x: View, [groups: Maybe = None], [axis: i64 = -1], alpha: f64, limit: f64, bias: f64, interleaved: bool,
        out: View,
    )
    Combine = "aclnnMoeFinalizeRoutingV2" from Stock on FROM_A2 (
        sorted: View, places: View, [residual: Maybe = None], [second_residual: Maybe = None], [bias: Maybe = None],
        weights: View, [ids: Maybe = None], [mode: i64 = 2], out: View,
    )

    Laser = "aclnnLaserAttention" from Mindiesd on UNTIL_A3 (
        query: View, key: View, value: View, [atten_mask: Maybe = None], [alibi_mask: Maybe = None],
        [drop_mask: Maybe = None], scale: f64, heads: i64, [layout: Text = c"BNSD"], [keep_prob: f64 = 1.0],
        pre_tokens: i64, next_tokens: i64, high_precision: bool, statistics: View, out: View,
    )
    LaserPreprocess = "aclnnLaPreprocess" from Mindiesd on A2_A3 (
        query: View, key: View, value: View, align: i64, out_query: View, out_key: View, out_value: View,
    )
    LaterLaserPreprocess = "aclnnLaPreprocess" from Mindiesd on A2_A3 (
        query: View, key: View, value: View, align: i64, [keeps_dtype: bool = false], out_query: View, out_key: View,
        out_value: View,
    )
    Estimate = "aclnnSparseBlockEstimate" from Mindiesd on A2_A3 (
        query: View, key: View, query_lengths: Ints, key_lengths: Ints, [layout: Text = c"BNSD"], stride: i64,
        block: i64, heads: i64, key_heads: i64, scale: f64, threshold: f64, causal: bool, keep_sink: bool,
        keep_recent: bool, row_sparse: f64, mask: View, counts: View,
    )
    AdaBlockSparse = "aclnnAdaBlockSparseAttention" from Mindiesd on A2_A3 (
        query: View, key: View, value: View, [pse_shift: Maybe = None], [atten_mask: Maybe = None],
        query_lengths: Ints, key_lengths: Ints, [deq_scale1: Maybe = None], [quant_scale1: Maybe = None],
        [deq_scale2: Maybe = None], [quant_scale2: Maybe = None], [quant_offset2: Maybe = None], mask: View,
        counts: View, heads: i64, scale: f64, pre_tokens: i64, next_tokens: i64, [layout: Text = c"BNSD"],
        key_heads: i64, [sparse_mode: i64 = 0], [inner_precise: i64 = 1], block: i64, causal: bool, out: View,
    )
    Rain = "aclnnRainFusionAttention" from Stock on A2_A3 (
        query: View, key: View, value: View, lists: View, counts: View, block_shape: Ints, [atten_mask: Maybe = None],
        query_lengths: Ints, key_lengths: Ints, [table: Maybe = None], query_layout: Text, key_layout: Text,
        key_heads: i64, [mask_type: i64 = 0], scale: f64, inner_precise: i64, [block_size: i64 = 0], out: View,
        [lse: Maybe = None],
    )
    BlockSparse = "aclnnBlockSparseAttention" from Stock on FROM_A2 (
        query: View, key: View, value: View, mask: View, [atten_mask: Maybe = None], block_shape: Ints,
        query_lengths: Ints, key_lengths: Ints, [table: Maybe = None], query_layout: Text, key_layout: Text,
        key_heads: i64, [mask_type: i64 = 0], scale: f64, inner_precise: i64, [block_size: i64 = 0],
        [pre_tokens: i64 = NO_BAND_32], [next_tokens: i64 = NO_BAND_32], [lse_flag: i64 = 1], out: View,
        lse: View,
    )
    BlockSparseV2 = "aclnnBlockSparseAttentionV2" from Stock on FROM_A2 (
        query: View, key: View, value: View, mask: View, [atten_mask: Maybe = None], block_shape: Ints,
        query_lengths: Ints, key_lengths: Ints, [table: Maybe = None], q_scale: Maybe, k_scale: Maybe, v_scale: Maybe,
        query_layout: Text, key_layout: Text, key_heads: i64, [mask_type: i64 = 0], scale: f64, inner_precise: i64,
        [block_size: i64 = 0], [pre_tokens: i64 = NO_BAND_32], [next_tokens: i64 = NO_BAND_32], [lse_flag: i64 = 1],
        out: View, lse: View,
    )
    BlockSparseV3 = "aclnnBlockSparseAttentionV3" from Stock on FROM_A2 (
        query: View, key: View, value: View, mask: View, [atten_mask: Maybe = None], block_shape: Ints,
        query_lengths: Ints, key_lengths: Ints, [table: Maybe = None], q_scale: Maybe, k_scale: Maybe, v_scale: Maybe,
        [p_scale: Maybe = None], query_layout: Text, key_layout: Text, key_heads: i64, [mask_type: i64 = 0],
        scale: f64, inner_precise: i64, [block_size: i64 = 0], [pre_tokens: i64 = NO_BAND_32],
        [next_tokens: i64 = NO_BAND_32], [lse_flag: i64 = 1], quant_mode: i64, [dst_type_max: f64 = 0.0], out: View,
        lse: View,
    )

    SparseFlashGrad = "aclnnSparseFlashAttentionGrad" from Stock on FROM_A2 (
        query: View, key: View, value: View, indices: View, d_out: View, out: View, max: View, sum: View,
        query_lengths: Maybe, key_lengths: Maybe, query_rope: Maybe, key_rope: Maybe, scale: f64, block: i64,
        layout: Text, mode: i64, [pre_tokens: i64 = NO_BAND], [next_tokens: i64 = NO_BAND],
        [deterministic: bool = true], d_query: View, d_key: View, d_value: View, d_query_rope: View, d_key_rope: View,
    )
    BlockSparseGrad = "aclnnBlockSparseAttentionGrad" from Stock on FROM_A2 (
        d_out: View, query: View, key: View, value: View, out: View, lse: View, mask: View, [atten_mask: Maybe = None],
        block_shape: Ints, query_lengths: Ints, key_lengths: Ints, query_layout: Text, key_layout: Text,
        key_heads: i64, [mask_type: i64 = 0], scale: f64, [pre_tokens: i64 = NO_BAND_32],
        [next_tokens: i64 = NO_BAND_32], dq: View, dk: View, dv: View,
    )
    SparseLoss = "aclnnSparseLightningIndexerGradKLLoss" from Stock on FROM_A2 (
        query: View, key: View, query_index: View, key_index: View, weights: View, indices: View, max: View, sum: View,
        query_rope: View, key_rope: View, query_lengths: Ints, key_lengths: Ints, scale: f64, layout: Text,
        [mode: i64 = 3], [pre_tokens: i64 = NO_BAND], [next_tokens: i64 = NO_BAND], [deterministic: bool = true],
        d_query: View, d_key: View, d_weights: View, loss: View,
    )
    SparseLossV2 = "aclnnSparseLightningIndexerGradKLLossV2" from Stock on A5 (
        query: View, key: View, query_index: View, key_index: View, weights: View, indices: View, max: View, sum: View,
        query_rope: View, key_rope: View, query_lengths: Ints, key_lengths: Ints, sinks: Maybe, scale: f64,
        layout: Text, [mode: i64 = 3], [pre_tokens: i64 = NO_BAND], [next_tokens: i64 = NO_BAND],
        [deterministic: bool = true], d_query: View, d_key: View, d_weights: View, loss: View,
    )
    IndexStatistics = "aclnnDenseLightningIndexerSoftmaxLse" from Stock on FROM_A2 (
        query_index: View, key_index: View, weights: View, query_lengths: Ints, key_lengths: Ints, layout: Text,
        [mode: i64 = 3], [pre_tokens: i64 = NO_BAND], [next_tokens: i64 = NO_BAND], max: View, sum: View,
    )
    DenseLoss = "aclnnDenseLightningIndexerGradKLLoss" from Stock on FROM_A2 (
        query: View, key: View, query_index: View, key_index: View, weights: View, max: View, sum: View,
        index_max: View, index_sum: View, query_rope: Maybe, key_rope: Maybe, query_lengths: Ints, key_lengths: Ints,
        scale: f64, layout: Text, [mode: i64 = 3], [pre_tokens: i64 = NO_BAND], [next_tokens: i64 = NO_BAND],
        d_query: View, d_key: View, d_weights: View, loss: View,
    )

    Adaln = "aclnnAdaLayerNorm" from Stock on A2_A3 (
        x: View, scale: View, shift: View, weight: Maybe, bias: Maybe, epsilon: f64, out: View,
    )
    AdalnV2 = "aclnnAdaLayerNormV2" from Stock on FROM_A2 (
        x: View, scale: View, shift: View, weight: Maybe, bias: Maybe, epsilon: f64, out: View, mean: Maybe,
        rstd: Maybe,
    )
    Layernorm = "aclnnLayerNormWithImplMode" from Stock on FROM_A2 (
        x: View, normalized_shape: Ints, weight: Maybe, bias: Maybe, epsilon: f64, out: View, mean: Maybe,
        rstd: Maybe, impl_mode: i32,
    )
    RmsNorm = "aclnnRmsNorm" from Stock on FROM_A2 (x: View, gamma: View, epsilon: f64, out: View, rstd: View,)

    MlaPreprocess = "aclnnMlaPreprocess" from Stock on A2_A3 (
        input: View, gamma0: View, beta0: View, scale0: View, offset0: View, wdqkv: Fractal, descale0: View,
        bias0: View, gamma1: View, beta1: View, scale1: View, offset1: View, wuq: Fractal, descale1: View, bias1: View,
        gamma2: View, cos: View, sin: View, wuk: View, latent_cache: View, rope_cache: View, slots: View,
        latent_scale: View, query_scale: View, [wdq_size: i64 = 0], [q_rope_size: i64 = 0], [k_rope_size: i64 = 0],
        [epsilon: f64 = mie_core::ops::mla_process::EPSILON], [q_rotary: i64 = 2], [k_rotary: i64 = 2],
        [transpose_wdq: bool = true], [transpose_wuq: bool = true], [transpose_wuk: bool = true], cache_mode: i64,
        quant_mode: i64, [normalises: bool = true], [wdkv_splits: i64 = 1], q_nope: View, latent_cache_out: View,
        q_rope: View, rope_cache_out: View,
    )
    TopKTopP = "aclnnApplyTopKTopP" from Stock on FROM_A2 (logits: View, p: Maybe, k: Maybe, out: View,)

    Hstu = "aclnnHstuJaggedForward" from Rec on FROM_A2 (
        q: View, k: View, v: View, mask: Maybe, bias: Maybe, query_offsets: View, key_offsets: View, context: Maybe,
        targets: Maybe, mask_type: i64, max_queries: i64, max_keys: i64, scale: f64, target_group: i64, alpha: f64,
        [deterministic: bool = true], out: View,
    )
    HstuBackward = "aclnnHstuJaggedBackward" from Rec on FROM_A2 (
        grad: View, q: View, k: View, v: View, mask: Maybe, bias: Maybe, query_offsets: View, key_offsets: View,
        context: Maybe, targets: Maybe, [layout: Text = c"jagged"], mask_type: i64, max_queries: i64, max_keys: i64,
        scale: f64, target_group: i64, alpha: f64, dq: View, dk: View, dv: View, dbias: Maybe,
    )
}

impl Entry {
    /// The general operators with which a plan prepares a kernel's inputs and finishes its outputs.
    pub fn is_elementwise(self) -> bool {
        matches!(self, Self::Zero | Self::Fill | Self::Copy | Self::Cast | Self::Add | Self::Quotient | Self::Remainder)
            || matches!(
                self,
                Self::Clamp | Self::Differs | Self::FillWhere | Self::Negative | Self::Below | Self::AtLeast
            )
            || matches!(self, Self::Any | Self::Count | Self::Sort | Self::Search | Self::LookUp)
    }

    /// This entry point, then its other versions that launch the same type of operator.
    pub fn sharing_a_kernel(self) -> impl Iterator<Item = Self> {
        let versions: &[Self] = match self {
            Self::SparseFlash | Self::SparseFlashV2 => &[Self::SparseFlash, Self::SparseFlashV2],
            Self::QuantSparseFlash | Self::VllmQuantSparseFlash | Self::QuantSparseFlashV2 => {
                &[Self::QuantSparseFlash, Self::QuantSparseFlashV2]
            }
            Self::SparseLoss | Self::SparseLossV2 => &[Self::SparseLoss, Self::SparseLossV2],
            Self::GroupedV4 | Self::GroupedV5 => &[Self::GroupedV4, Self::GroupedV5],
            Self::BlockSparse | Self::BlockSparseV2 | Self::BlockSparseV3 => {
                &[Self::BlockSparse, Self::BlockSparseV2, Self::BlockSparseV3]
            }
            _ => &[],
        };
        std::iter::once(self).chain(versions.iter().copied().filter(move |&other| other != self))
    }

    /// The prototypes that its provider has had under this name.
    pub fn forms(self) -> impl Iterator<Item = Self> {
        Self::ALL
            .into_iter()
            .filter(move |other| other.symbol() == self.symbol() && other.provider() == self.provider())
    }

    /// Whether its arguments in CANN have changed under this name, or are so recent that they may.
    pub fn needs_header(self) -> bool {
        self.forms().count() > 1
            || matches!(self, Self::Window | Self::WindowMetadata | Self::QuantWindow | Self::QuantWindowMetadata)
            || matches!(self, Self::IndexerV2 | Self::IndexerV2Metadata)
            || matches!(self, Self::QuantIndexerV2 | Self::QuantIndexerV2Metadata)
            || matches!(self, Self::SparseFlashV2 | Self::QuantSparseFlashV2 | Self::SparseLossV2)
            || matches!(self, Self::BlockSparseV2 | Self::BlockSparseV3)
    }

    pub fn expect_chip(self, chip: Chip) -> Result<()> {
        let chips = self.chips();
        let names = || chips.iter().map(|chip| chip.name()).collect::<Vec<_>>().join(", ");
        limit!(chips.contains(&chip), "the chip is an {chip}, but {} runs only on {}", self.symbol(), names());
        Ok(())
    }
}
