#include "base/blocks.h"

#include <numeric>

namespace standin {

Batch::Batch(const Tensor& tensor, const Text& layout, int64_t heads, const Shape& lengths) : lengths_(lengths) {
  require(tensor.rank() == static_cast<int64_t>(layout.size()), "a tensor's rank does not fit its layout");
  require(tensor.elements() > 0, "empty tensors are not supported");
  for (int64_t length : lengths) require(length >= 0, "a length is negative");
  if (layout == "TND") {
    view_ = tensor.transposed(0, 1);
    require(std::reduce(lengths.begin(), lengths.end()) == tensor.size(0), "the lengths must add up to T");
    return;
  }
  if (layout == "BSH") {
    require(heads > 0, "the number of heads must be positive");
    view_ = tensor.reshaped({tensor.size(0), tensor.size(1), heads, tensor.size(2) / heads}).transposed(1, 2);
  } else {
    require(layout == "BNSD" || layout == "BSND", "unknown layout");
    view_ = layout == "BNSD" ? tensor : tensor.transposed(1, 2);
  }
  if (lengths.size() <= 1) lengths_.assign(view_.size(0), lengths.empty() ? view_.size(2) : lengths[0]);
  require(items() == view_.size(0), "a length list does not match the batch");
  for (int64_t length : lengths_) require(length <= view_.size(2), "a length exceeds the tensor");
}

int64_t Batch::capacity() const {
  return view_.rank() == 4 ? view_.size(2) : *std::max_element(lengths_.begin(), lengths_.end());
}

Tensor Batch::head(int64_t b, int64_t h) const {
  if (view_.rank() == 4) return view_[b][h].narrowed(0, length(b));
  return view_[h].narrowed(std::reduce(lengths_.begin(), lengths_.begin() + b), length(b));
}

std::vector<Row> read_rows(const Tensor& matrix) {
  std::vector<Row> rows;
  for (int64_t i = 0; i < matrix.size(0); ++i) rows.push_back(matrix.row({i}));
  return rows;
}

Softmax Head::attend(int64_t i, double scale, const Shape& blocks, int64_t size, int64_t limit) const {
  Softmax softmax(out.size(1));
  const auto keys = static_cast<int64_t>(k.size());
  for (int64_t block : blocks) {
    require(block >= 0 && block * size < keys, "a selected block lies outside the keys");
    for (int64_t j = block * size; j < std::min({(block + 1) * size, keys, limit}); ++j) {
      softmax.add(scale * dot(q[i], k[j]), v[j]);
    }
  }
  return softmax;
}

void require_attention_shapes(const Batch& q, const Batch& k, const Batch& v, const Batch& out, int64_t key_heads) {
  require(k.heads() == key_heads && v.heads() == key_heads, "the number of key heads does not match the tensors");
  require(q.heads() % key_heads == 0, "the query heads must be a multiple of the key heads");
  require(k.capacity() == v.capacity(), "key and value have different lengths");
  for (const Batch* other : {&k, &v, &out}) {
    require(other->items() == q.items() && other->width() == q.width(), "batch or head sizes differ");
  }
}

void for_each_head(const Batch& q, const Batch& k, const Batch& v, const Batch& out,
                   const std::function<void(Head&)>& visit) {
  for (int64_t b = 0; b < q.items(); ++b) {
    for (int64_t h = 0; h < q.heads(); ++h) {
      const int64_t g = h / (q.heads() / k.heads());
      Head head{b, h, g, read_rows(q.head(b, h)), read_rows(k.head(b, g)), read_rows(v.head(b, g)), out.head(b, h)};
      visit(head);
    }
  }
}

}  // namespace standin
