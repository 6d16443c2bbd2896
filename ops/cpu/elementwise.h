// Each kernel passes over memory once: a row that it reads twice is still in the cache. All compute in fp32.

constexpr Index MIN_THREADED_ELEMENTS = 1 << 15;

// The first `count` lanes of `values`, and `filler` in the rest.
inline Floats first_lanes(Floats values, Index count, float filler = 0) {
  return __builtin_expect(count >= WIDTH, 1) ? values : lane_numbers() < int(count) ? values : splat(filler);
}

template <class T>
OUT_OF_LINE void normalize_row(const NormForward& p, Index row) {
  const T* stream = at<T>(p.hidden, row);
  if (p.update.data) {
    const T* update = at<T>(p.update, row);
    T* sums = at<T>(p.stream, row);
    for (Index i = 0, left = p.width; left > 0; i += WIDTH, left -= WIDTH)
      store(sums + i, load(stream + i, left) + load(update + i, left), left);
    stream = sums;
  }
  Floats totals = {}, squares = {};
  for (Index i = 0; p.bias.data && i < p.width; i += WIDTH) totals += load(stream + i, p.width - i);
  const float mean = sum(totals) / p.width;
  for (Index i = 0, left = p.width; left > 0; i += WIDTH, left -= WIDTH) {
    const Floats centred = first_lanes(load(stream + i, left) - mean, left);
    squares += centred * centred;
  }
  const float factor = 1 / std::sqrt(sum(squares) / p.width + p.epsilon);
  at<float>(p.statistics, row)[0] = mean, at<float>(p.statistics, row)[1] = factor;

  const T *weight = at<T>(p.weight), *bias = at<T>(p.bias);
  T* normed = at<T>(p.normed, row);
  for (Index i = 0, left = p.width; left > 0; i += WIDTH, left -= WIDTH) {
    const Floats scaled = (load(stream + i, left) - mean) * factor * load(weight + i, left);
    store(normed + i, bias ? scaled + load(bias + i, left) : scaled, left);
  }
}

template <class T>
void compute(const NormForward& p, int threads) {
#pragma omp parallel for num_threads(threads) if (p.rows * p.width >= MIN_THREADED_ELEMENTS)
  for (Index row = 0; row < p.rows; ++row) normalize_row<T>(p, row);
}

template <class T>
OUT_OF_LINE void norm_gradients(const NormBackward& p, Index row, float* grad_weight, float* grad_bias) {
  const T *stream = at<T>(p.stream, row), *grad = at<T>(p.grad_normed, row), *weight = at<T>(p.weight);
  const float mean = at<float>(p.statistics, row)[0], factor = at<float>(p.statistics, row)[1];
  Floats totals = {}, products = {};
  for (Index i = 0, left = p.width; left > 0; i += WIDTH, left -= WIDTH) {
    const Floats own = load(grad + i, left), unit = (load(stream + i, left) - mean) * factor;
    const Floats scaled = own * load(weight + i, left);
    totals += scaled, products += scaled * unit;
    store(grad_weight + i, load(grad_weight + i, left) + own * unit, left);
    if (p.has_bias) store(grad_bias + i, load(grad_bias + i, left) + own, left);
  }
  const float shift = p.has_bias ? sum(totals) / p.width : 0, along = sum(products) / p.width;

  const T* passed = p.grad_stream.data ? at<T>(p.grad_stream, row) : nullptr;
  T* result = at<T>(p.grad_hidden, row);
  for (Index i = 0, left = p.width; left > 0; i += WIDTH, left -= WIDTH) {
    const Floats unit = (load(stream + i, left) - mean) * factor;
    const Floats through_norm = (load(grad + i, left) * load(weight + i, left) - shift - unit * along) * factor;
    store(result + i, passed ? through_norm + load(passed + i, left) : through_norm, left);
  }
}

template <class T>
void compute(const NormBackward& p, int threads) {
#pragma omp parallel for num_threads(threads) if (p.rows * p.width >= MIN_THREADED_ELEMENTS)
  for (Index part = 0; part < p.parts; ++part) {
    float *grad_weight = at<float>(p.partial_sums, part, 0), *grad_bias = at<float>(p.partial_sums, part, 1);
    std::fill_n(grad_weight, p.width, 0.f), std::fill_n(grad_bias, p.width, 0.f);
    for (Index row = p.rows * part / p.parts; row < p.rows * (part + 1) / p.parts; ++row)
      norm_gradients<T>(p, row, grad_weight, grad_bias);
  }
}

inline Floats sigmoid(Floats x) {
  const Floats small = softmax_weight(x > 0 ? -x : x);
  return (x > 0 ? splat(1) : small) / (1 + small);
}

template <class T>
void compute(const SwiGLU& p, int threads) {
#pragma omp parallel for num_threads(threads) if (p.rows * p.width >= MIN_THREADED_ELEMENTS)
  for (Index row = 0; row < p.rows; ++row) {
    const Index width = p.width;
    const T *features = at<T>(p.features, row), *grads = p.grad.data ? at<T>(p.grad, row) : nullptr;
    T* output = at<T>(p.output, row);
    for (Index i = 0, left = width; left > 0; i += WIDTH, left -= WIDTH) {
      const Floats gate = load(features + i, left), up = load(features + width + i, left), opening = sigmoid(gate);
      if (grads) {
        const Floats grad = load(grads + i, left) * opening;
        store(output + i, grad * up * (1 + gate * (1 - opening)), left);
        store(output + width + i, grad * gate, left);
      } else {
        store(output + i, gate * opening * up, left);
      }
    }
  }
}

template <class T>
void compute(const Rotary& p, int threads) {
#pragma omp parallel for num_threads(threads) if (p.tokens * p.batch * p.heads * p.size >= MIN_THREADED_ELEMENTS)
  for (Index index = 0; index < p.tokens * p.batch; ++index) {
    const Index token = index / p.batch, row = index % p.batch, turned = p.turned;
    const float *cos = at<float>(p.cos, token, row), *sin = at<float>(p.sin, token, row);
    for (Index head = 0; head < p.heads; ++head) {
      const T* from = at<T>(p.input, token, row, head);
      T* to = at<T>(p.output, token, row, head);
      for (Index i = 0, left = turned; left > 0; i += WIDTH, left -= WIDTH) {
        const Floats first = load(from + i, left), second = load(from + turned + i, left);
        const Floats cosine = load(cos + i, left), sine = load(sin + i, left) * p.direction;
        store(to + i, first * cosine - second * sine, left);
        store(to + turned + i, second * cosine + first * sine, left);
      }
      std::copy(from + 2 * turned, from + p.size, to + 2 * turned);
    }
  }
}

template <class T>
OUT_OF_LINE float logsumexp(const T* logits, Index words) {
  constexpr Index STRETCH = 64 * WIDTH;  // a long row is summed in stretches, which keeps its rounding small
  Floats peaks = splat(std::numeric_limits<float>::lowest()), totals = {};
  for (Index start = 0; start < words; start += STRETCH) {
    const Index stop = std::min(words, start + STRETCH);
    Floats highest = peaks, added = {};
    for (Index i = start; i < stop; i += WIDTH)
      highest = larger(highest, first_lanes(load(logits + i, stop - i), stop - i, -INFINITY));
    for (Index i = start; i < stop; i += WIDTH) {
      __builtin_prefetch(logits + i + STRETCH);
      added += first_lanes(softmax_weight(load(logits + i, stop - i) - highest), stop - i);
    }
    totals = totals * softmax_weight(peaks - highest) + added, peaks = highest;
  }
  const float peak = largest(peaks);
  return peak + std::log(sum(totals * softmax_weight(peaks - peak)));
}

template <class T>
OUT_OF_LINE void logits_to_gradient(T* logits, Index words, Index columns, Index label, float lse, float factor) {
  const bool is_here = label >= 0 && label < words;
  const float at_label = is_here ? std::expm1(widened(logits + label) - lse) * factor : 0;
  for (Index i = 0, left = words; left > 0; i += WIDTH, left -= WIDTH)
    store(logits + i, softmax_weight(load(logits + i, left) - lse) * factor, left);
  std::fill(logits + words, logits + columns, T{});
  if (is_here) narrow(logits + label, at_label);
}

template <class T>
void compute(const CrossEntropy& p, int threads) {
#pragma omp parallel for num_threads(threads) if (p.rows * p.columns >= MIN_THREADED_ELEMENTS)
  for (Index row = 0; row < p.rows; ++row) {
    [[maybe_unused]] const FlushSubnormals flush;
    T* logits = at<T>(p.logits, row);
    const Index label = at<Index>(p.labels)[row] - p.first_word;
    if (p.factors.data) {
      logits_to_gradient(logits, p.words, p.columns, label, at<float>(p.lse)[row], at<float>(p.factors)[row]);
    } else {
      at<float>(p.lse)[row] = logsumexp(logits, p.words);
      at<float>(p.target)[row] = label >= 0 && label < p.words ? widened(logits + label) : 0;
    }
  }
}
