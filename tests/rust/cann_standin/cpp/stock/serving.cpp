// CANN's own indexer and sparse flash attention.
#include "base/entry.h"

using namespace standin;

constexpr Entry kEntry{"stock", kA2A3And950};

#include "base/serving_entries.h"
