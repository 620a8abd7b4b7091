"""The shim fills each C struct from its schema by position, so their names, types and defaults must agree."""

import ctypes
import re

LAYOUTS = ("BSND", "TND", "PA_BSND", "BNSD", "BSH")
UNSET = -1
C_NAMES = {"is_highPrecision": "is_high_precision", "self": "input"}
UNREAD = {
    ("mie_ops::sliding_window_attention", "mask"),
    ("mie_ops::sparse_flash_mla", "metadata"),
    ("mie_ops::sparse_flash_mla_grad", "metadata"),
}
C_TYPES = {
    "Tensor": "const struct mie_tensor *",
    "written": "struct mie_tensor *",
    "List[int]": "const int64_t *",
    "str": "const char *",
    "float": "double ",
}


def struct_fields(name, header, library):
    """(declaration, default) of each field, with a forward's fields in place of the pointer to them."""
    struct = re.search(rf"typedef struct (mie_\w+) mie_{name}_args;|typedef struct (mie_{name}_args) {{", header)
    body = re.search(rf"struct {struct[1] or struct[2]} {{(.*?)^}}", header, re.S | re.M)[1]
    fields = re.findall(r"^  (\w.*);", body, re.M)
    initial = (ctypes.c_char * 8 * len(fields))()
    assert getattr(library, f"mie_{name}_init")(initial, ctypes.c_size_t(ctypes.sizeof(initial))) == 0
    for field, word in list(zip(fields, initial, strict=True))[1:]:
        if forward := re.fullmatch(r"const struct mie_(\w+)_args \*forward", field):
            yield from struct_fields(forward[1], header, library)
        elif field.startswith(C_TYPES["str"]):
            yield field, (ctypes.c_char_p.from_buffer(word).value or b"").decode()
        else:
            yield field, (ctypes.c_double if field.startswith("double") else ctypes.c_int64).from_buffer(word).value


def schema_fields(schema):
    """The same as the schema implies them. The default is None where the schema has none."""
    for argument in schema.arguments:
        name = C_NAMES.get(argument.name, argument.name)
        kind, default = re.sub(r"Optional\[(.*)\]", r"\1", str(argument.type)), argument.default_value
        if (schema.name, name) in UNREAD:
            continue
        if argument.alias_info and argument.alias_info.is_write:
            kind = "written"
        if kind == "str" and "layout" in name:
            kind, default = "int", default and LAYOUTS.index(default)
        if argument.has_default_value() and default is None:
            default = {"bool": UNSET, "str": ""}.get(kind, 0)
            if kind in ("int", "float"):
                yield f"int64_t has_{name}", 0
        # C has null for a list's default.
        yield C_TYPES.get(kind, "int64_t ") + name, 0 if kind == "List[int]" else default
        if kind == "List[int]":
            yield f"size_t {name}_count", 0


def assert_schema_fills_struct(schema, header, library):
    fields, implied = list(struct_fields(schema.name.partition("::")[2], header, library)), list(schema_fields(schema))
    assert [field for field, _ in fields] == [field for field, _ in implied]
    assert [wanted for field, wanted in zip(fields, implied, strict=True) if wanted[1] not in (None, field[1])] == []
