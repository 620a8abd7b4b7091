#include "base/sequences.h"

#include <algorithm>

namespace standin {

Layout parse_layout(const Text& text, const char* paged_name) {
  if (text == "BSND") return Layout::kPadded;
  if (text == "TND") return Layout::kPacked;
  if (text != paged_name) fail(ACLNN_ERR_PARAM_INVALID, "unknown layout " + text);
  return Layout::kPaged;
}

void require_layout_pair(Layout query, Layout key) {
  require(query != Layout::kPaged && (key == query || key == Layout::kPaged), "the layouts do not go together");
}

void require_page_size(const Tensor& cache) {
  require(cache.size(1) > 0 && cache.size(1) % 16 == 0 && cache.size(1) <= 1024,
          "a page holds a multiple of 16 rows, at most 1024");
}

Sequences Sequences::from_lengths(Layout layout, const Tensor& data, const Tensor& lengths, const Tensor& table) {
  require(layout == Layout::kPadded || lengths.present, "packed and paged layouts need lengths");
  Sequences sequences{layout, layout == Layout::kPadded ? data.size(0) : lengths.size(0), {}, {}, table};
  (layout == Layout::kPacked ? sequences.ends : sequences.lengths) = lengths;
  require_form(lengths, ACL_INT32, {sequences.batch});
  sequences.validate(data);
  return sequences;
}

Sequences Sequences::from_offsets(Layout layout, const Tensor& data, const Tensor& offsets, const Tensor& lengths,
                                  const Tensor& table) {
  require(offsets.present == (layout == Layout::kPacked), "offsets go with the packed layout, and only with it");
  if (!offsets) return from_lengths(layout, data, lengths, table);
  const Sequences sequences{layout, offsets.size(0) - 1, lengths, offsets, table};
  require_form(offsets, ACL_INT32, {sequences.batch + 1});
  require_form(lengths, ACL_INT32, {sequences.batch});
  sequences.validate(data);
  return sequences;
}

void Sequences::validate(const Tensor& data) const {
  require(data.rank() == (layout == Layout::kPacked ? 3 : 4), "a tensor's rank does not fit its layout");
  require(batch > 0 && data.elements() > 0, "empty tensors are not supported");
  require(table.present == (layout == Layout::kPaged), "a block table goes with the paged layout, and only with it");
  if (!table) return;
  require_form(table, ACL_INT32, {batch, table.size(1)});
  require_page_size(data);
}

int64_t Sequences::start(int64_t b) const {
  if (ends.size(0) == batch) return b == 0 ? 0 : ends.integer({b - 1});
  require(ends.integer({0}) == 0, "offsets must start at 0");
  return ends.integer({b});
}

int64_t Sequences::length(const Tensor& data, int64_t b) const {
  const int64_t length = lengths ? lengths.integer({b}) : ends ? start(b + 1) - start(b) : data.size(1);
  require(length >= 0, "a length is negative");
  return length;
}

Tensor Sequences::rows(const Tensor& data, int64_t b) const {
  return layout == Layout::kPacked ? data.narrowed(start(b), start(b + 1) - start(b)) : data[b];
}

Row Sequences::key(const Tensor& data, int64_t b, int64_t j) const {
  if (layout == Layout::kPaged) return data.row({table.integer({b, j / data.size(1)}), j % data.size(1), 0});
  if (layout == Layout::kPadded) return data.row({b, j, 0});
  require(j >= 0 && start(b) + j < start(b + 1), "a key lies outside its sequence");
  return data.row({start(b) + j, 0});
}

Shape with_tail(const Tensor& tensor, int64_t dropped, const Shape& tail) {
  tensor.size(-dropped);
  Shape shape(tensor.shape.begin(), tensor.shape.end() - dropped);
  shape.insert(shape.end(), tail.begin(), tail.end());
  return shape;
}

void require_metadata(const Tensor& metadata) {
  require_form(metadata, ACL_INT32, {release() > Release::kAugust ? 2048 : 1024});
}

Row metadata_digest(const Shape& attributes, const Text& layouts, std::initializer_list<Tensor> lengths) {
  Row digest(attributes.begin(), attributes.end());
  const auto add = [&](const Text& text) { digest.push_back(std::hash<Text>{}(text) % INT32_MAX); };
  add(layouts);
  for (const Tensor& tensor : lengths) {
    const Row values = tensor ? tensor.values() : Row{};
    add(to_text(Shape(values.begin(), values.end())));
  }
  return digest;
}

void write_metadata(const Tensor& metadata, const Row& digest, const Shape& longest) {
  Row values = digest;
  for (int64_t length : longest) values.push_back(std::min<int64_t>(length, INT32_MAX));
  values.resize(metadata.elements());
  metadata.set_values(values);
}

void check_metadata(const Tensor& metadata, const Row& digest, const Shape& actual) {
  const Row values = metadata.values();
  size_t next = 0;
  for (double expected : digest) {
    if (values[next++] == expected) continue;
    fail(ACLNN_ERR_PARAM_INVALID, "the metadata was made from other arguments (item " + std::to_string(next - 1) + ")");
  }
  for (int64_t length : actual) {
    const double declared = values[next++];
    require(declared == -1 || declared >= length, "a sequence is longer than the metadata's maximum");
  }
}

int64_t longest(const Sequences& sequences, const Tensor& data) {
  int64_t most = 0;
  for (int64_t b = 0; b < sequences.batch; ++b) most = std::max(most, sequences.length(data, b));
  return most;
}

}  // namespace standin
