//! The shim's `operators.cpp`: each operator's schema, and the field that each of its arguments fills.

use mie_core::Layout;

use super::{listed, wrapped};
use crate::MIE_UNSET;
use crate::declaration::{Declaration, Field, Kind, Torch, Value};

/// An argument in PyTorch.
struct Argument {
    name: &'static str,
    in_schema: String,
    /// A `Parameter` of `call.h`.
    parameter: String,
}

pub fn kernels() -> String {
    let kernels: String = Declaration::all().map(kernel).collect();
    format!(
        "// Generated from rust/capi by `make header`. Do not edit.\n// clang-format off\n#include \"call.h\"\n\n\
         namespace mie_torch::kernels {{\n\n{kernels}}}  // namespace mie_torch::kernels\n"
    )
}

fn kernel(declared: &Declaration) -> String {
    let Declaration { name, outputs, .. } = *declared;
    let (in_schema, parameters): (Vec<_>, Vec<_>) =
        arguments(declared, "args").into_iter().map(|argument| (argument.in_schema, argument.parameter)).unzip();
    let results = if outputs == 1 { "Tensor".into() } else { format!("({})", vec!["Tensor"; outputs].join(", ")) };
    let is_private = declared.fields.iter().any(|field| field.torch.contains(&Torch::Returned));
    let register = if is_private { "MIE_PRIVATE_KERNEL" } else { "MIE_KERNEL" };
    let schema =
        wrapped(&format!("{register}({name}, R\"(("), listed(in_schema, &format!(") -> {results})\") {{")), "    ");
    let forward = declared.forward().map_or(String::new(), |Declaration { name, .. }| {
        format!("  auto forward = defaults(mie_{name}_init);\n  args.forward = &forward;\n")
    });
    let call = wrapped(&format!("  Call(\"{name}\", frame, {{"), listed(parameters, "})"), "      ");
    format!(
        "{schema}\n  auto args = defaults(mie_{name}_init);\n{forward}{call}\n      \
         .run(args, mie_{name}_outputs, mie_{name}, {outputs});\n}}\n\n"
    )
}

/// In the schema's order. `args` names the struct in C++.
fn arguments(declared: &Declaration, args: &str) -> Vec<Argument> {
    let (mut all, mut alias_sets) = (Vec::<Argument>::new(), 'a'..);
    for (at, field @ &Field { name, kind, torch, .. }) in declared.fields.iter().enumerate() {
        let mut in_schema = match kind {
            Kind::Presence => continue,
            Kind::Forward => {
                all.extend(arguments(declared.forward().unwrap(), "forward"));
                continue;
            }
            Kind::Written => spelling(field, &format!("Tensor({}!)", alias_sets.next().unwrap())),
            Kind::Tensor => spelling(field, "Tensor"),
            Kind::Int => spelling(field, "int"),
            Kind::Size => spelling(field, "SymInt"),
            Kind::Sizes => spelling(field, "SymInt[]"),
            Kind::Flag => spelling(field, "bool"),
            Kind::Float => spelling(field, "float"),
            Kind::Layout | Kind::Text => spelling(field, "str"),
        };
        let more = match declared.fields[..at].last() {
            Some(flag) if flag.kind == Kind::Presence => format!(", &{args}.{}", flag.name),
            _ if kind == Kind::Layout => format!(", nullptr, \"{name}\""),
            _ => String::new(),
        };
        let taken_as = if torch.contains(&Torch::Fractal) { "Fractal".into() } else { format!("{kind:?}") };
        let parameter = format!("{{k{taken_as}, {}, &{args}.{name}{more}}}", in_schema.contains('?'));
        if torch.contains(&Torch::Keywords) {
            in_schema.insert_str(0, "*, ");
        }
        let before = torch.iter().find_map(|quirk| if let Torch::Before(next) = quirk { Some(*next) } else { None });
        let place = before.map_or(all.len(), |next| all.iter().position(|argument| argument.name == next).unwrap());
        all.insert(place, Argument { name, in_schema, parameter });
        if let Some(&Torch::ThenUnread(name)) = torch.iter().find(|quirk| matches!(quirk, Torch::ThenUnread(_))) {
            let (in_schema, parameter) = (format!("Tensor? {name}=None"), "{kTensor, true, nullptr}".into());
            all.push(Argument { name, in_schema, parameter });
        }
    }
    all
}

fn spelling(field: &Field, type_name: &str) -> String {
    if let Some(&Torch::Spelt(spelt)) = field.torch.iter().find(|quirk| matches!(quirk, Torch::Spelt(_))) {
        return spelt.into();
    }
    let default = match (field.kind, field.default) {
        _ if field.torch.contains(&Torch::Required) => String::new(),
        (_, None) | (Kind::Flag, Some(Value::Int(MIE_UNSET))) => if field.is_optional { "=None" } else { "" }.into(),
        (Kind::Flag, Some(Value::Int(flag))) => if flag == 0 { "=False" } else { "=True" }.into(),
        (Kind::Layout, Some(Value::Int(number))) => format!("='{}'", Layout::ALL[number as usize]),
        (_, Some(Value::Int(number))) => format!("={number}"),
        (_, Some(Value::Float(number))) => format!("={number:?}"),
        (_, Some(Value::Text(text))) => format!("='{}'", text.to_str().unwrap()),
    };
    format!("{type_name}{} {}{default}", if field.is_optional { "?" } else { "" }, field.name)
}
