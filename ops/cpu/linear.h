// A few rows times a matrix. The matrix comes from memory once, so each thread streams through its share of it.

constexpr int STREAMS = WIDTH == 4 ? 4 : 8;    // rows of the matrix that a thread reads side by side
constexpr int TOGETHER = WIDTH == 16 ? 4 : 2;  // input rows that fit in the registers beside four of those
constexpr Index AHEAD = 768;                   // bytes between a load and its prefetch
constexpr Index MIN_THREADED_WEIGHTS = 1 << 14;

// One load of bf16 weights holds two vectors: a shift gives the even elements, and a mask the odd ones.
template <class T>
constexpr int PER_LOAD = std::is_same_v<T, Brain> ? 2 : 1;

template <class T>
inline Floats load_part(const T* from, int part) {
  if constexpr (PER_LOAD<T> == 1) return load(from);
  else return (Floats)(part ? read_as<Bits>(from) & 0xffff0000 : read_as<Bits>(from) << 16);
}

template <class T>
void normalize(float* x, const Linear& p) {
  Floats totals = {}, squares = {};
  if (p.prologue == Prologue::layernorm) {
    for (Index i = 0; i < p.inputs; i += WIDTH) totals += load(x + i);
    const float mean = sum(totals) / p.inputs;
    for (Index i = 0; i < p.inputs; ++i) x[i] -= mean;
  }
  for (Index i = 0; i < p.inputs; i += WIDTH) squares += load(x + i) * load(x + i);
  const float factor = 1 / std::sqrt(sum(squares) / p.inputs + p.epsilon);
  for (Index i = 0; i < p.inputs; i += WIDTH) {
    const Floats scaled = load(x + i) * factor * load(at<T>(p.norm_weight) + i, p.inputs - i);
    store(x + i, p.norm_bias.data ? scaled + load(at<T>(p.norm_bias) + i, p.inputs - i) : scaled);
  }
}

// One input row after its prologue, in fp32 and with zeros up to a whole number of vectors.
template <class T>
void prepare(float* x, const T* input, const Linear& p) {
  widen(x, input, p.inputs);
  if (p.prologue == Prologue::layernorm || p.prologue == Prologue::rmsnorm) normalize<T>(x, p);
  for (Index i = 0; p.prologue == Prologue::gelu && i < p.inputs; ++i) x[i] *= 0.5f * std::erfc(-0.70710678f * x[i]);
  for (Index i = 0; p.prologue == Prologue::gelu_tanh && i < p.inputs; i += WIDTH) {
    const Floats v = load(x + i);  // (1 + tanh u) / 2 is the sigmoid of 2u
    store(x + i, v / (1 + exponential(-1.59576912f * v * (1 + 0.044715f * v * v))));
  }
  for (Index i = 0; p.prologue == Prologue::swiglu && i < p.inputs; i += WIDTH) {
    const Floats gate = load(x + i);
    store(x + i, gate / (1 + exponential(-gate)) * load(input + p.inputs + i, p.inputs - i));
  }
  // Into the order in which `load_part` gives the weights.
  for (Index i = 0; PER_LOAD<T> == 2 && i + 2 * WIDTH <= p.inputs; i += 2 * WIDTH) {
    const Floats first = load(x + i), second = load(x + i + WIDTH);
    store(x + i, alternate<0>(first, second));
    store(x + i + WIDTH, alternate<1>(first, second));
  }
}

// Input rows `row` to `row + ROWS` times the matrix's rows `column`, `column + apart`, and so on.
template <int ROWS, int COLUMNS, class T>
OUT_OF_LINE void multiply(const Linear& p, const float* inputs, Index row, Index column, Index apart) {
  const Index width = padded(p.inputs);
  const T* weights[COLUMNS];
  for (int c = 0; c < COLUMNS; ++c) weights[c] = at<T>(p.weight, column + c * apart);
  Floats totals[ROWS][COLUMNS] = {};
  const float* x = inputs + row * width;
  Index i = 0;
  for (; i + PER_LOAD<T> * WIDTH <= p.inputs; i += PER_LOAD<T> * WIDTH)
    for (int c = 0; c < COLUMNS; ++c) {
      __builtin_prefetch(weights[c] + i + AHEAD / sizeof(T));
      for (int part = 0; part < PER_LOAD<T>; ++part) {
        const Floats weight = load_part(weights[c] + i, part);
        for (int r = 0; r < ROWS; ++r) totals[r][c] += weight * load(x + r * width + i + part * WIDTH);
      }
    }
  for (; i < p.inputs; i += WIDTH)
    for (int c = 0; c < COLUMNS; ++c) {
      const Floats weight = load(weights[c] + i, p.inputs - i);
      for (int r = 0; r < ROWS; ++r) totals[r][c] += weight * load(x + r * width + i);
    }

  for (int r = 0; r < ROWS; ++r) {
    const Floats results = sums<COLUMNS>(totals[r]);
    for (int c = 0; c < COLUMNS; ++c) {
      T* output = at<T>(p.output, row + r) + column + c * apart;
      const float bias = p.bias.data ? widened(at<T>(p.bias) + column + c * apart) : 0;
      narrow(output, results[c] + bias + (p.accumulates ? widened(output) : 0));
    }
  }
}

template <int COLUMNS, class T>
void multiply_all(const Linear& p, const float* inputs, Index column, Index apart) {
  Index row = 0;
  if constexpr (COLUMNS > 1)
    for (; row + TOGETHER <= p.rows; row += TOGETHER)
      for (int c = 0; c < COLUMNS; c += 4) multiply<TOGETHER, 4, T>(p, inputs, row, column + c * apart, apart);
  for (; row < p.rows; ++row) multiply<1, COLUMNS, T>(p, inputs, row, column, apart);
}

template <class T>
void compute(const Linear& p, int threads) {
  // A vector that straddled two cache lines would cost two loads.
  std::vector<float> room(p.rows * padded(p.inputs) + WIDTH);
  float* inputs = room.data() + -reinterpret_cast<std::uintptr_t>(room.data()) % sizeof(Floats) / sizeof(float);
  for (Index row = 0; row < p.rows; ++row) prepare(inputs + row * padded(p.inputs), at<T>(p.input, row), p);

  // The streams lie far apart, so that each is long enough for the processor to fetch ahead.
  const Index apart = p.outputs / STREAMS;
#pragma omp parallel for num_threads(threads) schedule(static) if (p.inputs * p.outputs >= MIN_THREADED_WEIGHTS)
  for (Index column = 0; column < apart; ++column) multiply_all<STREAMS, T>(p, inputs, column, apart);
  for (Index column = STREAMS * apart; column < p.outputs; ++column) multiply_all<1, T>(p, inputs, column, 0);
}
