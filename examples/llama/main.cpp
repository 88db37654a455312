// Runs llama.cpp on stowmem's memory, beside the stock library, and fails if the text differs.
//
//   llama compare MODEL             one model each way, for the speed and the memory held
//   llama share LIMIT_MIB MODEL...  the models take turns under one limit
#include <llama-cpp.h>

#include <ctime>
#include <list>

#include "buffer_type.hpp"

namespace {

constexpr char PROMPT[] = "The three most important ideas in computer memory management are";
constexpr int TOKENS = 32, TOKENS_PER_TURN = 8;
constexpr double MIB = 1 << 20;

void require(bool condition, const std::string& complaint) {
  if (!condition) throw std::runtime_error(complaint);
}

// Continues the prompt greedily, on one thread. With no `memory` it is llama.cpp as it comes.
class writer {
 public:
  writer(const char* path, buffer_type* memory) : memory_(memory) {
    ggml_backend_dev_t no_gpus[] = {nullptr};
    llama_model_tensor_buft_override all_weights[] = {{".*", memory ? memory->get() : nullptr}, {nullptr, nullptr}};
    llama_model_params model = llama_model_default_params();
    model.devices = no_gpus;
    if (memory) {
      model.tensor_buft_overrides = all_weights;
      model.use_mmap = false;
    }
    model_.reset(llama_model_load_from_file(path, model));
    require(model_ != nullptr, std::string("could not load ") + path);

    llama_context_params context = llama_context_default_params();
    context.n_ctx = 512;
    context.n_threads = context.n_threads_batch = 1;
    on_memory([&] { context_.reset(llama_init_from_model(model_.get(), context)); });
    require(context_ != nullptr, "could not make a context");
    input_.resize(llama_tokenize(vocabulary(), PROMPT, sizeof PROMPT - 1, input_.data(), input_.size(), true, true));
  }

  // Writes one token, and gives the processor time that it took.
  double step() {
    std::clock_t start = std::clock();
    llama_batch batch = llama_batch_get_one(input_.data(), input_.size());
    on_memory([&] { require(llama_decode(context_.get(), batch) == 0, "decoding failed"); });
    input_ = {llama_sampler_sample(sampler_.get(), context_.get(), -1)};
    char piece[256];
    text.append(piece, llama_token_to_piece(vocabulary(), input_[0], piece, sizeof piece, 0, true));
    return double(std::clock() - start) / CLOCKS_PER_SEC;
  }

  std::string text = PROMPT;

 private:
  const llama_vocab* vocabulary() const { return llama_model_get_vocab(model_.get()); }

  template <class Work>
  void on_memory(Work work) {
    memory_ ? memory_->as_default(work) : work();
  }

  buffer_type* memory_;
  llama_model_ptr model_;
  llama_context_ptr context_;
  llama_sampler_ptr sampler_{llama_sampler_init_greedy()};
  std::vector<llama_token> input_ = std::vector<llama_token>(sizeof PROMPT);
};

stowmem::device open_host(uint64_t limit_bytes) {
  auto options = stowmem::sized<stowmem_device_options>();
  options.backend = STOWMEM_BACKEND_HOST;
  options.limit_bytes = limit_bytes;
  options.spill_to_dir = ".";
  return stowmem::device(options);
}

void compare(const char* path) {
  stowmem::device device = open_host(STOWMEM_UNLIMITED);
  buffer_type memory(device, "model", /*can_sleep=*/false);
  writer stock(path, nullptr), ours(path, &memory);
  // The prompt, and the stock model's first reads of its mapped file, are not timed.
  stock.step(), ours.step();
  double stock_seconds = 0, our_seconds = 0;
  for (int token = 1; token < TOKENS; token++) {
    if (token % 2 == 0) stock_seconds += stock.step();
    our_seconds += ours.step();
    if (token % 2 == 1) stock_seconds += stock.step();
  }
  std::printf("%s\n", ours.text.c_str());
  require(ours.text == stock.text, "the stock text is: " + stock.text);
  double held = device.stats().peak_held_bytes, live = memory.peak_live_bytes();
  std::fprintf(stderr, "%.1f tokens a second, %.3f of the stock speed\nheld %.1f MiB, %.4f times the live bytes\n",
               (TOKENS - 1) / our_seconds, stock_seconds / our_seconds, held / MIB, held / live);
  require(held <= 1.02 * live, "that is more than 1.02");
}

struct tenant {
  tenant(const stowmem::device& device, const char* path, size_t number)
      : path(path), memory(device, "model " + std::to_string(number), /*can_sleep=*/true), model(path, &memory) {
    memory.sleep();
  }

  const char* path;
  buffer_type memory;
  writer model;
};

void share(uint64_t limit_bytes, const std::vector<const char*>& paths) {
  stowmem::device device = open_host(limit_bytes);
  std::list<tenant> tenants;
  for (const char* path : paths) tenants.emplace_back(device, path, tenants.size());
  for (int turn = 0; turn < TOKENS / TOKENS_PER_TURN; turn++) {
    for (tenant& it : tenants) {
      it.memory.wake();
      for (int token = 0; token < TOKENS_PER_TURN; token++) it.model.step();
      it.memory.sleep();
    }
  }

  double live = 0;
  for (tenant& it : tenants) {
    writer stock(it.path, nullptr);
    for (int token = 0; token < TOKENS; token++) stock.step();
    std::printf("%s\n", it.model.text.c_str());
    require(it.model.text == stock.text, "the stock text is: " + stock.text);
    live += it.memory.peak_live_bytes();
  }
  stowmem_tier_stats file = device.tier_stats(STOWMEM_TIER_FILE);
  std::fprintf(stderr, "%.1f MiB of models ran in %.1f MiB; %.1f MiB were written to the file, and %.1f read\n", live / MIB,
               device.stats().peak_held_bytes / MIB, file.written_bytes / MIB, file.read_bytes / MIB);
  require(live > limit_bytes, "they would all have fitted: give a lower limit");
}

}  // namespace

int main(int argc, char** argv) try {
  auto only_errors = [](ggml_log_level level, const char* text, void*) {
    if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
  };
  llama_log_set(only_errors, nullptr);
  llama_backend_init();
  std::string mode = argc > 1 ? argv[1] : "";
  if (mode == "compare" && argc == 3) {
    compare(argv[2]);
  } else {
    uint64_t limit_mib = mode == "share" && argc > 3 ? std::strtoull(argv[2], nullptr, 10) : 0;
    require(limit_mib > 0 && limit_mib < 1u << 30, "usage: llama compare MODEL, or llama share LIMIT_MIB MODEL...");
    share(limit_mib << 20, {argv + 3, argv + argc});
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
