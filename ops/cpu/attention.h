// Decode attention. A thread takes a stretch of one row's keys with all their heads, which lie end to end in memory.

constexpr Index MIN_KEYS_PER_THREAD = 32;

// The softmax of one query over some of the keys.
struct Running {
  float peak = -INFINITY;
  float totals[WIDTH] = {};
};

template <class T>
void rotate(T* to, const T* from, const Attention& p, Index row) {
  const float *cos = at<float>(p.cos, row), *sin = at<float>(p.sin, row);
  for (Index i = 0; i < p.turned; ++i) {
    const float first = widened(from + i), second = widened(from + i + p.turned);
    narrow(to + i, first * cos[i] - second * sin[i]);
    narrow(to + i + p.turned, second * cos[i] + first * sin[i]);
  }
  std::copy(from + 2 * p.turned, from + p.size, to + 2 * p.turned);
}

// sums[0 : VECTORS * WIDTH] = kept * sums + weights @ values[:, first : first + VECTORS * WIDTH]
template <int VECTORS, class T>
inline void add_values(float* sums, float kept, Floats weights, const T* const* values, Index first, Index count) {
  Floats totals[VECTORS];
  for (int v = 0; v < VECTORS; ++v) totals[v] = load(sums + v * WIDTH) * kept;
  for (int key = 0; key < WIDTH; ++key)
    for (int v = 0; v < VECTORS; ++v) totals[v] += weights[key] * load(values[key] + first + v * WIDTH, count);
  for (int v = 0; v < VECTORS; ++v) store(sums + v * WIDTH, totals[v]);
}

// One query against WIDTH keys. `bias` is -inf for those that only fill the block.
template <class T>
inline void add_block(const float* query, const T* const* keys, const T* const* values, Floats bias, Index size,
                      Running& running, float* weighted) {
  Floats products[WIDTH] = {};
  Index i = 0;
  for (; i + WIDTH <= size; i += WIDTH)
    for (int key = 0; key < WIDTH; ++key) products[key] += load(query + i) * load(keys[key] + i);
  if (i < size)
    for (int key = 0; key < WIDTH; ++key) products[key] += load(query + i) * load(keys[key] + i, size - i);

  const Floats scores = sums<WIDTH>(products) + bias;
  const float peak = std::max(running.peak, largest(scores));
  const float kept = peak == running.peak ? 1.f : std::exp(running.peak - peak);
  const Floats weights = exponential(scores - peak);
  running.peak = peak;
  store(running.totals, load(running.totals) * kept + weights);
  for (i = 0; i + 4 * WIDTH <= size; i += 4 * WIDTH) add_values<4>(weighted + i, kept, weights, values, i, WIDTH);
  for (; i < size; i += WIDTH) add_values<1>(weighted + i, kept, weights, values, i, size - i);
}

template <class T>
void attend(const Attention& p, Index row, Index next, Index stop, const float* queries, Running* running,
            float* weighted) {
  const auto* visible = p.visible.data ? at<std::uint8_t>(p.visible, row) : nullptr;
  const Index group = p.heads / p.key_value_heads, width = padded(p.size);
  while (true) {
    // Hidden keys are never read, so whatever they hold cannot reach the result.
    Index tokens[WIDTH];
    int count = 0;
    for (; next < stop && count < WIDTH; ++next)
      if (!visible || visible[next]) tokens[count++] = next;
    if (!count) return;
    Floats bias = {};
    for (int key = count; key < WIDTH; ++key) tokens[key] = tokens[0], bias[key] = -INFINITY;

    for (Index head = 0; head < p.key_value_heads; ++head) {
      const T *keys[WIDTH], *values[WIDTH];
      for (int key = 0; key < WIDTH; ++key)
        keys[key] = at<T>(p.keys, tokens[key], row, head), values[key] = at<T>(p.values, tokens[key], row, head);
      for (Index member = 0; member < group; ++member) {
        // The next block's keys and values, a few with each query, so that memory is never idle or swamped.
        for (Index key = WIDTH * member / group; key < WIDTH * (member + 1) / group && next + key < stop; ++key)
          for (Index i = 0; i < p.size; i += 64 / sizeof(T)) {
            __builtin_prefetch(at<T>(p.keys, next + key, row, head) + i, 0, 2);
            __builtin_prefetch(at<T>(p.values, next + key, row, head) + i, 0, 2);
          }
        const Index query = head * group + member;
        add_block(queries + query * width, keys, values, bias, p.size, running[query], weighted + query * width);
      }
    }
  }
}

// One head's results over the stretches, which lie `stride` heads apart.
template <class T>
void merge(T* output, Index size, const Running* running, float* weighted, Index splits, Index stride) {
  float peak = -INFINITY, total = 0;
  for (Index split = 0; split < splits; ++split) peak = std::max(peak, running[split * stride].peak);
  for (Index split = 0; split < splits; ++split) {
    const Running& part = running[split * stride];
    const float factor = part.peak == peak ? 1.f : std::exp(part.peak - peak);
    total += factor * sum(load(part.totals));
    const float* values = weighted + split * stride * padded(size);
    for (Index i = 0; i < size; ++i) weighted[i] = (split ? weighted[i] : 0) + factor * values[i];
  }
  for (Index i = 0; i < size; ++i) narrow(output + i, total == 0 ? 0 : weighted[i] / total);
}

template <class T>
void compute(const Attention& p, int threads) {
  const Index length = *at<Index>(p.length), width = padded(p.size);
  if (length < 0 || length >= p.capacity) throw std::out_of_range("the cache has no room for the new token");
  const Index first = std::max<Index>(0, length + 1 - p.window), count = length + 1 - first;
  const Index splits = std::clamp<Index>(count / MIN_KEYS_PER_THREAD, 1, threads / std::gcd<Index>(threads, p.batch));

  std::vector<float> queries(p.batch * p.heads * width), weighted(queries.size() * splits);
  std::vector<Running> running(p.batch * splits * p.heads);
  std::vector<T> rotated(p.size);
  for (Index row = 0; row < p.batch; ++row) {
    for (Index head = 0; head < p.key_value_heads; ++head) {
      rotate(at<T>(p.keys, length, row, head), at<T>(p.key, row, head), p, row);
      std::copy_n(at<T>(p.value, row, head), p.size, at<T>(p.values, length, row, head));
    }
    for (Index head = 0; head < p.heads; ++head) {
      float* query = &queries[(row * p.heads + head) * width];
      rotate(rotated.data(), at<T>(p.query, row, head), p, row);
      for (Index i = 0; i < p.size; i += WIDTH) store(query + i, load(&rotated[i], p.size - i) * p.scale);
    }
  }

#pragma omp parallel for num_threads(threads) if (p.batch * splits > 1)
  for (Index task = 0; task < p.batch * splits; ++task) {
    const Index row = task / splits, split = task % splits;
    attend<T>(p, row, first + count * split / splits, first + count * (split + 1) / splits,
              &queries[row * p.heads * width], &running[task * p.heads], &weighted[task * p.heads * width]);
  }

  for (Index row = 0; row < p.batch; ++row)
    for (Index head = 0; head < p.heads; ++head) {
      const Index part = row * splits * p.heads + head;
      merge(at<T>(p.output, row, head), p.size, &running[part], &weighted[part * width], splits, p.heads);
    }
}
