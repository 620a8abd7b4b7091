# Turns a frozen header into C11 that compiles only against a header that is compatible with it: constants keep their
# values, functions and typedefs their types, fields their offsets and types, and only self-sized structs may grow.

function pin(condition, what) { printf "_Static_assert(%s, \"%s changed\");\n", condition, what }

BEGIN { print "#include <mie_ops.h>" }

/^ *\/\*/ { in_comment = 1 }
in_comment { in_comment = !/\*\//; next }

/^#define MIE_[A-Z0-9_]+ / { pin($2 " == " $3, $2); next }
/^#/ || /extern "C"/ { next }

/^typedef struct mie_[a-z0-9_]+ \{/ { type = $3; count = 0; print "struct frozen_" type " {"; next }
type && /^\}/ {
  print "};"
  frozen = "struct frozen_" type
  pin("sizeof(" type ") " (fields[1] == "struct_size" ? ">=" : "==") " sizeof(" frozen ")", "the size of " type)
  for (at = 1; at <= count; at++) {
    field = fields[at]
    pin("offsetof(" type ", " field ") == offsetof(" frozen ", " field ")", "the offset of " type "." field)
    types = "__typeof__(((" type "*)0)->" field "), __typeof__(((" frozen "*)0)->" field ")"
    pin("__builtin_types_compatible_p(" types ")", "the type of " type "." field)
  }
  type = ""
  next
}
type { field = $NF; gsub(/^\*+|(\[.*\])?;$/, "", field); fields[++count] = field }

# A function must still be declared. Then C itself refuses a second declaration, or typedef, of another type.
!type && !/^typedef/ && match($0, /mie_[a-z0-9_]+\(/) {
  name = substr($0, RSTART, RLENGTH - 1)
  pin("sizeof &" name, name)
}
{ print }
