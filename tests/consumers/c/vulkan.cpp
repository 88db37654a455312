// Vulkan from C++, on a real driver. run.sh turns on the validation layers, and sets STOWMEM_CONF=backend=vulkan.
#include <sys/wait.h>
#include <unistd.h>
#include <vulkan/vulkan.h>

#include <future>

#include "expect.h"
#include "stowmem.hpp"

static stowmem::device open_device(const stowmem_vulkan_options& vulkan, const char* scratch = ".") {
  auto options = stowmem::sized<stowmem_device_options>();
  options.backend = STOWMEM_BACKEND_VULKAN;
  options.vulkan = &vulkan;
  options.limit_bytes = 16 * MIB;
  options.spill_to_host_bytes = 16 * MIB;
  options.spill_to_dir = scratch;
  return stowmem::device(options);
}

static stowmem_vulkan_options with_flags(uint32_t flags) {
  auto vulkan = stowmem::sized<stowmem_vulkan_options>();
  vulkan.capacity_bytes = 128 * MIB;
  vulkan.flags = flags;
  return vulkan;
}

static stowmem_vulkan_handles handles_of(const stowmem_device* device) {
  auto handles = stowmem::sized<stowmem_vulkan_handles>();
  OK(stowmem_vulkan_get_handles(device, &handles));
  return handles;
}

static void fill_by_command(const stowmem::device& device, const stowmem::stream& stream, stowmem_range range, uint8_t byte) {
  stowmem_vulkan_place place = stowmem::locate(device, stream.writes(range));
  stowmem::record(stream, [&](VkCommandBuffer commands) {
    vkCmdFillBuffer(commands, place.buffer, place.offset, range.bytes, byte * 0x01010101u);
    REFUSED(STOWMEM_IN_CALLBACK, "may not call", stowmem_stream_synchronize(stream));
  });
}

static void what_commands_wrote_comes_back_from_both_tiers(const stowmem::device& device) {
  stowmem::stream stream(device), other(device);
  std::vector<stowmem::spillable> layers;
  for (uint8_t layer = 0; layer < 12; layer++) {
    stowmem::buffer pin = layers.emplace_back(stream, 4 * MIB).pin_mut(stream);
    stream.fill(pin, 0xee);
    fill_by_command(device, stream, pin.range(MIB, 3 * MIB), layer);
  }
  for (uint8_t layer = 0; layer < 12; layer++) {
    stowmem::buffer pin = layers[layer].pin(other);
    EXPECT(byte_at(other, pin, MIB - 1) == 0xee && byte_at(other, pin, MIB) == layer && byte_at(other, pin, 4 * MIB - 1) == layer);
  }
  EXPECT(device.tier_stats(STOWMEM_TIER_HOST).read_bytes > 0 && device.tier_stats(STOWMEM_TIER_FILE).read_bytes > 0);
}

static void memory_of_other_uses_shares_the_device(const stowmem::device& device) {
  auto vulkan = stowmem::sized<stowmem_vulkan_options>();
  vulkan.same_as = device;
  vulkan.memory_use = STOWMEM_VULKAN_USE_UPLOAD;
  stowmem::device upload = open_device(vulkan);
  vulkan.memory_use = STOWMEM_VULKAN_USE_DOWNLOAD;
  stowmem::device download = open_device(vulkan);
  EXPECT(handles_of(upload).device == handles_of(device).device);
  vulkan.max_allocations = 5;
  EXPECT_THROW(stowmem::error, "beside same_as", open_device(vulkan));

  stowmem::stream stream(device), uploads(upload), downloads(download);
  stowmem::buffer from(uploads, 6), local(stream, 6), to(downloads, 6);
  memcpy(from.host_writes(), "hello", 6);
  stream.copy(local, from);
  local.reallocate(stream, 3 * MIB);
  stream.queue_upload(local.range(0, 1), "j");
  stream.copy(to, local.range(0, 6));
  EXPECT(!strcmp(static_cast<const char*>(to.host_reads()), "jello"));
  EXPECT_THROW(stowmem::error, "access from the host", local.host_reads());
  stowmem::memory_resource memory(upload);
  EXPECT(std::pmr::vector<int>(1000, 7, &memory).back() == 7);
}

static void a_submission_takes_its_place_between_two_streams(const stowmem::device& device) {
  stowmem::stream before(device), after(device);
  stowmem_vulkan_handles handles = handles_of(device);
  VkSemaphoreTypeCreateInfo type{VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO, nullptr, VK_SEMAPHORE_TYPE_TIMELINE, 0};
  VkSemaphoreCreateInfo info{VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, &type, 0};
  VkSemaphore theirs, ours;
  uint64_t their_value, our_value = 9, reached;
  OK(vkCreateSemaphore(handles.device, &info, nullptr, &ours));
  stowmem::buffer buffer(before, 8 * MIB);
  before.fill(buffer, 1);
  OK(stowmem_vulkan_signal(before, &theirs, &their_value));

  VkPipelineStageFlags stage = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;
  VkTimelineSemaphoreSubmitInfo values{VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO, nullptr, 1, &their_value, 1, &our_value};
  VkSubmitInfo submission{VK_STRUCTURE_TYPE_SUBMIT_INFO, &values, 1, &theirs, &stage, 0, nullptr, 1, &ours};
  auto submit = [&] {
    OK(vkQueueSubmit(handles.queues[0], 1, &submission, VK_NULL_HANDLE));
    REFUSED(STOWMEM_IN_CALLBACK, "may not call", stowmem_vulkan_wait(after, ours, our_value));
  };
  OK(stowmem_vulkan_with_queues(device, [](void* it) { (*static_cast<decltype(submit)*>(it))(); }, &submit));
  OK(stowmem_vulkan_wait(after, ours, our_value));
  after.synchronize();
  OK(vkGetSemaphoreCounterValue(handles.device, ours, &reached));
  EXPECT(reached == our_value);
  vkDestroySemaphore(handles.device, ours, nullptr);

  REFUSED(STOWMEM_INVALID_ARGUMENT, "semaphore is null", stowmem_vulkan_wait(after, nullptr, 1));
  REFUSED(STOWMEM_INVALID_ARGUMENT, "value's pointer is null", stowmem_vulkan_signal(after, &theirs, nullptr));
  REFUSED(STOWMEM_INVALID_ARGUMENT, "function is null", stowmem_vulkan_record(after, nullptr, nullptr));
  EXPECT_THROW(stowmem::error, "not in this Vulkan device", stowmem::locate(device, &reached));
}

static void images_and_buffers_of_the_callers_are_bound_to_our_memory(const stowmem::device& device) {
  VkDevice vulkan = handles_of(device).device;
  stowmem::stream stream(device);
  stowmem::budget budget("textures", 2 * MIB);
  VkImageCreateInfo image_info{VK_STRUCTURE_TYPE_IMAGE_CREATE_INFO, nullptr, 0, VK_IMAGE_TYPE_2D, VK_FORMAT_R8G8B8A8_UNORM,
                               {500, 500, 1}, 1, 1, VK_SAMPLE_COUNT_1_BIT, VK_IMAGE_TILING_OPTIMAL, VK_IMAGE_USAGE_SAMPLED_BIT,
                               VK_SHARING_MODE_EXCLUSIVE, 0, nullptr, VK_IMAGE_LAYOUT_UNDEFINED};
  VkBufferCreateInfo buffer_info{VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, nullptr, 0, 1000, VK_BUFFER_USAGE_INDEX_BUFFER_BIT,
                                 VK_SHARING_MODE_EXCLUSIVE, 0, nullptr};
  VkImage image;
  VkBuffer buffer;
  OK(vkCreateImage(vulkan, &image_info, nullptr, &image));
  OK(vkCreateBuffer(vulkan, &buffer_info, nullptr, &buffer));
  auto alloc_for = [&](VkImage image, VkBuffer buffer, const stowmem_request* request) {
    stowmem_buffer* memory;
    stowmem::check(stowmem_vulkan_alloc_for(stream, image, buffer, request, &memory));
    return stowmem::buffer(memory);
  };
  EXPECT_THROW(stowmem::error, "either", alloc_for(image, buffer, nullptr));
  EXPECT_THROW(stowmem::error, "zeroed", alloc_for(image, nullptr, stowmem::request().zeroed()));
  stowmem::buffer texels = alloc_for(image, nullptr, stowmem::request().charge(budget)), indices = alloc_for(nullptr, buffer, nullptr);
  EXPECT(budget.stats().used_bytes >= 1000000);
  stowmem_vulkan_place place = stowmem::locate(device, texels.data());
  OK(vkBindImageMemory(vulkan, image, place.memory, place.memory_offset));
  place = stowmem::locate(device, indices.data());
  OK(vkBindBufferMemory(vulkan, buffer, place.memory, place.memory_offset));
  vkDestroyImage(vulkan, image, nullptr);
  vkDestroyBuffer(vulkan, buffer, nullptr);
}

static void a_device_of_the_callers_is_released_after_its_last_use() {
  VkApplicationInfo application{VK_STRUCTURE_TYPE_APPLICATION_INFO, nullptr, nullptr, 0, nullptr, 0, VK_API_VERSION_1_2};
  VkInstanceCreateInfo instance{VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, nullptr, 0, &application, 0, nullptr, 0, nullptr};
  auto handles = stowmem::sized<stowmem_vulkan_handles>();
  uint32_t one = 1;
  float priority = 1;
  VkQueue queue;
  OK(vkCreateInstance(&instance, nullptr, &handles.instance));
  EXPECT(vkEnumeratePhysicalDevices(handles.instance, &one, &handles.physical_device) >= 0);
  VkPhysicalDeviceTimelineSemaphoreFeatures timelines{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_TIMELINE_SEMAPHORE_FEATURES, nullptr, VK_TRUE};
  VkDeviceQueueCreateInfo queues{VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, nullptr, 0, 0, 1, &priority};
  VkDeviceCreateInfo info{VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, &timelines, 0, 1, &queues, 0, nullptr, 0, nullptr, nullptr};
  OK(vkCreateDevice(handles.physical_device, &info, nullptr, &handles.device));
  vkGetDeviceQueue(handles.device, 0, 0, &queue);

  std::promise<void> release;
  std::future<void> released = release.get_future();
  stowmem_vulkan_options vulkan = with_flags(0);
  vulkan.release = [](void* it) { static_cast<std::promise<void>*>(it)->set_value(); };
  vulkan.context = &release;
  EXPECT_THROW(stowmem::error, "join is not", open_device(vulkan));
  vulkan.join = &handles;
  EXPECT_THROW(stowmem::error, "get_instance_proc_addr is null", open_device(vulkan));
  vulkan.get_instance_proc_addr = vkGetInstanceProcAddr;
  EXPECT_THROW(stowmem::error, "needs a queue", open_device(vulkan));
  handles.queues = &queue;
  handles.queue_count = 1;
  EXPECT_THROW(stowmem::error, "", open_device(vulkan, "no such folder"));
  vulkan.flags = STOWMEM_VULKAN_PAGES;
  EXPECT_THROW(stowmem::error, "sparse", open_device(vulkan));
  vulkan.flags = 0;

  stowmem::device device = open_device(vulkan);
  EXPECT(handles_of(device).queues[0] == queue && handles_of(device).features == 0);
  what_commands_wrote_comes_back_from_both_tiers(device);
  stowmem::stream last(device);
  device.close();
  EXPECT(released.wait_for(std::chrono::seconds(0)) == std::future_status::timeout);
  last.close();
  EXPECT(released.wait_for(std::chrono::seconds(60)) == std::future_status::ready);
  vkDestroyDevice(handles.device, nullptr);
  vkDestroyInstance(handles.instance, nullptr);
}

static void malloc_works_and_a_child_is_refused() {
  void* memory = stowmem_calloc(1000, 1, 0, nullptr);
  stowmem_vulkan_place place = stowmem::locate(stowmem::device::from_environment(), memory);
  EXPECT(place.buffer && place.memory && place.device_address);
  auto grow = [](void*) { REFUSED(nullptr, "task may not", stowmem_malloc(64 * MIB, 0, nullptr)); };
  OK(stowmem_vulkan_with_queues(stowmem::device::from_environment(), grow, nullptr));
  int status;
  pid_t child = fork();
  if (child == 0) _exit(stowmem_malloc(1, 0, nullptr) || stowmem_last_status() != STOWMEM_FORKED);
  EXPECT(waitpid(child, &status, 0) == child && status == 0);
  stowmem_free(memory, 1000, 0, nullptr);
  OK(stowmem_device_synchronize(stowmem::device::from_environment()));
}

int main() try {
  for (uint32_t flags : {STOWMEM_VULKAN_PAGES, STOWMEM_VULKAN_NO_PAGES}) {
    stowmem::device device = open_device(with_flags(flags));
    what_commands_wrote_comes_back_from_both_tiers(device);
    memory_of_other_uses_shares_the_device(device);
    a_submission_takes_its_place_between_two_streams(device);
    images_and_buffers_of_the_callers_are_bound_to_our_memory(device);
    device.close();
  }
  EXPECT_THROW(stowmem::error, "unknown Vulkan flags 0x3", open_device(with_flags(3)));
  a_device_of_the_callers_is_released_after_its_last_use();
  malloc_works_and_a_child_is_refused();
} catch (const std::exception& error) {
  fprintf(stderr, "%s\n", error.what());
  return 1;
}
