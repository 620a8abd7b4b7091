//! An operator with its arguments as plain values.

use std::fmt;

use mie_ops::declaration::{self, Field, Kind};

use crate::draw::Draw;
use crate::expected::Answer;
use crate::{Array, DType, Operator, Size};

#[derive(Debug, Clone)]
pub enum Value {
    Int(i64),
    Float(f64),
    List(Vec<i64>),
    Text(&'static str),
    Tensor(Option<Array>),
}

macro_rules! values_from {
    ($($source:ty => $convert:expr;)*) => {$(
        impl From<$source> for Value {
            fn from(value: $source) -> Self {
                $convert(value)
            }
        }
    )*};
}

values_from! {
    i64 => Self::Int;
    usize => |size| Self::Int(size as i64);
    bool => |flag| Self::Int(i64::from(flag));
    f64 => Self::Float;
    &'static str => Self::Text;
    &[usize] => |sizes: &[usize]| Self::List(sizes.iter().map(|&size| size as i64).collect());
    Array => |array| Self::Tensor(Some(array));
    Option<Array> => Self::Tensor;
}

impl Value {
    fn default_of(field: &Field) -> Option<Self> {
        Some(match (field.kind, field.default) {
            (Kind::Forward, _) => return None,
            (_, Some(declaration::Value::Int(value))) => Self::Int(value),
            (_, Some(declaration::Value::Float(value))) => Self::Float(value),
            (_, Some(declaration::Value::Text(text))) => Self::Text(text.to_str().expect("a default is UTF-8")),
            (Kind::Tensor | Kind::Written, _) => Self::Tensor(None),
            (Kind::Sizes, _) => Self::List(Vec::new()),
            (Kind::Float, _) => Self::Float(0.0),
            _ => Self::Int(0),
        })
    }
}

#[derive(Clone)]
pub struct Case {
    pub operator: &'static Operator,
    pub(crate) values: Vec<(&'static str, Value)>,
    /// Less than the operator's for a caller built against an older header.
    pub(crate) struct_size: usize,
    /// The context's.
    pub(crate) precision: i64,
}

impl Case {
    /// Every argument at its default.
    pub fn new(operator: &'static Operator) -> Self {
        let fields = operator.fields.iter().chain(operator.forward().into_iter().flat_map(|forward| forward.fields));
        let values = fields.filter_map(|field| Some((field.name, Value::default_of(field)?))).collect();
        Self { operator, values, struct_size: operator.struct_size, precision: mie_ops::MIE_PRECISION_EXACT }
    }

    /// A valid call, the same for the same seed.
    pub fn draw(operator: &'static Operator, size: Size, seed: u64) -> Self {
        let mut case = Self::new(operator);
        (operator.generate)(&mut Draw::new(size, seed), &mut case);
        case
    }

    pub fn set(&mut self, name: &str, value: impl Into<Value>) -> &mut Self {
        let slot = self.values.iter_mut().find(|(known, _)| *known == name);
        slot.unwrap_or_else(|| panic!("there is no argument {name}")).1 = value.into();
        self
    }

    /// Takes the arguments that `other` has under the same names.
    pub(crate) fn take_from(&mut self, other: &Self) {
        for (name, value) in &mut self.values {
            other.get(name).inspect(|&given| value.clone_from(given));
        }
    }

    /// A call of another operator, with those of these arguments that it has.
    pub(crate) fn as_call_of(&self, operator: &str) -> Self {
        let mut call = Self::new(Operator::named(operator));
        call.take_from(self);
        call
    }

    /// Ends the argument struct early, so that later fields take their defaults.
    pub(crate) fn truncate(&mut self, struct_size: usize) {
        self.struct_size = struct_size;
        for field in self.operator.fields.iter().filter(|field| field.end() > struct_size) {
            Value::default_of(field).map(|default| self.set(field.name, default));
        }
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Value> {
        self.values.iter().find(|(known, _)| *known == name).map(|(_, value)| value)
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub(crate) fn int(&self, name: &str) -> i64 {
        let Some(&Value::Int(value)) = self.get(name) else { panic!("{name} is not an integer") };
        value
    }

    pub(crate) fn one_of(&self, name: &str, options: &[i64]) -> i64 {
        assert!(options.contains(&self.int(name)), "{name} should be one of {options:?}");
        self.int(name)
    }

    pub(crate) fn flag(&self, name: &str) -> bool {
        self.one_of(name, &[0, 1]) == 1
    }

    pub(crate) fn positive(&self, name: &str) -> usize {
        assert!(self.int(name) > 0, "{name} should be positive");
        self.int(name) as usize
    }

    pub(crate) fn finite(&self, name: &str) -> f64 {
        let Some(&Value::Float(value)) = self.get(name) else { panic!("{name} is not a float") };
        assert!((value as f32).is_finite(), "{name} should be finite");
        value
    }

    pub(crate) fn text(&self, name: &str) -> &'static str {
        let Some(&Value::Text(text)) = self.get(name) else { panic!("{name} is not text") };
        text
    }

    /// A list without negative entries.
    pub(crate) fn sizes(&self, name: &str) -> Vec<usize> {
        let Some(Value::List(list)) = self.get(name) else { panic!("{name} is not a list") };
        list.iter().map(|&size| size.try_into().expect("a list has a negative entry")).collect()
    }

    /// Also `None` if the operator has no such argument.
    pub fn optional(&self, name: &str) -> Option<&Array> {
        if let Value::Tensor(array) = self.get(name)? { array.as_ref() } else { panic!("{name} is not a tensor") }
    }

    pub fn tensor(&self, name: &str) -> &Array {
        self.optional(name).unwrap_or_else(|| panic!("{name} is missing"))
    }

    pub fn tensors(&self) -> impl Iterator<Item = (&'static str, &Array)> {
        self.values.iter().filter_map(|(name, value)| match value {
            Value::Tensor(array) => Some((*name, array.as_ref()?)),
            _ => None,
        })
    }

    /// What the call must give. Panics if the call is invalid.
    pub(crate) fn answer(&self) -> Answer {
        (self.operator.reference)(self)
    }

    /// [`Self::answer`], after which all that the reference did not need is poisoned.
    pub(crate) fn answer_and_poison(&self) -> Answer {
        let answer = self.answer();
        self.tensors().for_each(|(_, array)| array.poison_unread());
        answer
    }

    /// The dtype of results that `unrounded` leaves in f32.
    pub(crate) fn unless_unrounded(&self, dtype: DType) -> DType {
        if self.has("unrounded") && self.flag("unrounded") { DType::F32 } else { dtype }
    }

    /// The same call on contiguous tensors that share no memory.
    pub(crate) fn tidy(&self) -> Self {
        let mut tidy = self.clone();
        for (name, array) in self.tensors() {
            tidy.set(name, Array::new(array.dtype, array.shape(), &array.values()));
        }
        if self.has("value") && self.has("kv_format") && !self.text("kv_format").is_empty() {
            tidy.set("value", None);
        }
        tidy
    }

    /// Prints the case if a panic passes while the result lives. For a crash or a hang, `MIE_OPS_TEST_SHOW=1` prints
    /// it beforehand.
    pub(crate) fn shown_on_failure(&self, seed: u64) -> impl Drop {
        struct Shown<'a>(&'a Case, u64);
        impl Drop for Shown<'_> {
            fn drop(&mut self) {
                if std::thread::panicking() {
                    eprintln!("seed {}: {:?}", self.1, self.0);
                }
            }
        }
        if std::env::var_os("MIE_OPS_TEST_SHOW").is_some() {
            eprintln!("seed {seed}: {self:?}");
        }
        Shown(self, seed)
    }
}

impl fmt::Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} with struct_size {}", self.operator.name, self.struct_size)?;
        self.values.iter().try_for_each(|(name, value)| match value {
            Value::Tensor(None) => Ok(()),
            Value::Tensor(Some(array)) => writeln!(f, "  {name} = {array:?}"),
            _ => writeln!(f, "  {name} = {value:?}"),
        })
    }
}
