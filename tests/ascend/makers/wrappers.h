// What the files that use either kind of string share.
#pragma once

namespace makers {

/// Thrown when a hand-written wrapper turns from checking its arguments to preparing the launch.
struct ChecksPassed {};

constexpr int kErrorLevel = 3;

/// Adds to the calling thread's error message.
void report(const char* text);
/// Whether the stand-in plays an A3 and not an A2.
bool is_a3();

inline unsigned cube_cores() { return is_a3() ? 24 : 20; }
inline const char* soc_name() { return is_a3() ? "Ascend910_9391" : "Ascend910B3"; }

}  // namespace makers

#define REPORT_FORMATTED(format)                   \
  char text[1024];                                 \
  va_list arguments;                               \
  va_start(arguments, format);                     \
  vsnprintf(text, sizeof text, format, arguments); \
  va_end(arguments);                               \
  makers::report(text)
