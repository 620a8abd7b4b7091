/* What the second release adds to ../v1/mie_ops.h: its new constants and functions, and whole structs that are new or
 * have grown, each as the generated header spells it. */

#define MIE_UNSET -1
