// NIXL's C++ calls, passed on to src/ffi.rs as plain C. Nothing is decided here.
#include "nixl_abi.h"

struct Backend;

struct Bytes {
    Bytes(const std::string &text) noexcept : start(text.data()), len(text.size()) {}
    std::string text() const { return {start, len}; }

    const char *start;
    size_t len;
};

using PutBytes = void(void *, Bytes) noexcept;
using PutNotification = void(void *, Bytes, Bytes) noexcept;

extern "C" {
const char *laneway_nixl_version();
Backend *laneway_nixl_create(Bytes agent, Bytes staging);
void laneway_nixl_destroy(Backend *);
nixl_status_t laneway_nixl_connection_info(Backend *, PutBytes, void *);
nixl_status_t laneway_nixl_add_agent(Backend *, Bytes agent, Bytes info);
nixl_status_t laneway_nixl_connect(Backend *, Bytes agent);
nixl_status_t laneway_nixl_remove_agent(Backend *, Bytes agent);
nixl_status_t laneway_nixl_register(Backend *, uintptr_t address, size_t len, bool on_gpu, nixlBackendMD **);
nixl_status_t laneway_nixl_deregister(Backend *, nixlBackendMD *);
nixl_status_t laneway_nixl_region_info(Backend *, const nixlBackendMD *, PutBytes, void *);
nixl_status_t laneway_nixl_load_region(Backend *, Bytes agent, uintptr_t address, size_t len, Bytes info,
                                       nixlBackendMD **);
nixl_status_t laneway_nixl_load_own_region(Backend *, nixlBackendMD *, nixlBackendMD **);
nixl_status_t laneway_nixl_unload_region(Backend *, nixlBackendMD *);
nixl_status_t laneway_nixl_prepare(Backend *, bool is_write, const nixlMetaDesc *local, size_t local_count,
                                   const nixlMetaDesc *remote, size_t remote_count, Bytes agent, nixlBackendReqH **);
nixl_status_t laneway_nixl_post(Backend *, nixlBackendReqH *, const Bytes *notification);
nixl_status_t laneway_nixl_check(nixlBackendReqH *);
nixl_status_t laneway_nixl_release(nixlBackendReqH *);
nixl_status_t laneway_nixl_notify(Backend *, Bytes agent, Bytes message);
nixl_status_t laneway_nixl_take_notifications(Backend *, PutNotification, void *);
}

static void put_bytes(void *text, Bytes bytes) noexcept { *static_cast<std::string *>(text) = bytes.text(); }

static void put_notification(void *list, Bytes agent, Bytes message) noexcept {
    static_cast<Notifications *>(list)->emplace_back(agent.text(), message.text());
}

static MemoryTypes memory_types() { return {DRAM_SEG, VRAM_SEG}; }

class LanewayEngine final : public nixlBackendEngine {
    Backend *rust;

  public:
    explicit LanewayEngine(const nixlBackendInitParams &init)
        : nixlBackendEngine(init), rust(laneway_nixl_create(agent, params["staging"])) {
        init_failed = !rust;
    }
    ~LanewayEngine() override { laneway_nixl_destroy(rust); }

    bool supportsRemote() const override { return true; }
    bool supportsLocal() const override { return true; }
    bool supportsNotif() const override { return true; }
    MemoryTypes getSupportedMems() const override { return memory_types(); }

    nixl_status_t getConnInfo(std::string &info) const override {
        return laneway_nixl_connection_info(rust, put_bytes, &info);
    }
    nixl_status_t loadRemoteConnInfo(const std::string &name, const std::string &info) override {
        return laneway_nixl_add_agent(rust, name, info);
    }
    nixl_status_t connect(const std::string &name) override { return laneway_nixl_connect(rust, name); }
    nixl_status_t disconnect(const std::string &name) override { return laneway_nixl_remove_agent(rust, name); }

    nixl_status_t registerMem(const nixlBlobDesc &memory, const nixl_mem_t &type, nixlBackendMD *&region) override {
        if (type != DRAM_SEG && type != VRAM_SEG) return NIXL_ERR_NOT_SUPPORTED;
        return laneway_nixl_register(rust, memory.address, memory.len, type == VRAM_SEG, &region);
    }
    nixl_status_t deregisterMem(nixlBackendMD *region) override { return laneway_nixl_deregister(rust, region); }
    nixl_status_t getPublicData(const nixlBackendMD *region, std::string &info) const override {
        return laneway_nixl_region_info(rust, region, put_bytes, &info);
    }
    nixl_status_t loadRemoteMD(const nixlBlobDesc &memory, const nixl_mem_t &, const std::string &name,
                               nixlBackendMD *&region) override {
        return laneway_nixl_load_region(rust, name, memory.address, memory.len, memory.blob, &region);
    }
    nixl_status_t loadLocalMD(nixlBackendMD *own, nixlBackendMD *&region) override {
        return laneway_nixl_load_own_region(rust, own, &region);
    }
    nixl_status_t unloadMD(nixlBackendMD *region) override { return laneway_nixl_unload_region(rust, region); }

    nixl_status_t prepXfer(const nixl_xfer_op_t &operation, const Descriptors &local, const Descriptors &remote,
                           const std::string &name, nixlBackendReqH *&request,
                           const nixlBackendOptionalArgs *) const override {
        return laneway_nixl_prepare(rust, operation == NIXL_WRITE, local.descriptors.data(), local.descriptors.size(),
                                    remote.descriptors.data(), remote.descriptors.size(), name, &request);
    }
    nixl_status_t postXfer(const nixl_xfer_op_t &, const Descriptors &, const Descriptors &, const std::string &,
                           nixlBackendReqH *&request, const nixlBackendOptionalArgs *options) const override {
        if (!options || !options->has_notification) return laneway_nixl_post(rust, request, nullptr);
        const Bytes notification = options->notification;
        return laneway_nixl_post(rust, request, &notification);
    }
    nixl_status_t checkXfer(nixlBackendReqH *request) const override { return laneway_nixl_check(request); }
    nixl_status_t releaseReqH(nixlBackendReqH *request) const override { return laneway_nixl_release(request); }

    nixl_status_t genNotif(const std::string &name, const std::string &message) const override {
        return laneway_nixl_notify(rust, name, message);
    }
    nixl_status_t getNotifs(Notifications &list) override {
        return laneway_nixl_take_notifications(rust, put_notification, &list);
    }
};

extern "C" const nixlBackendPlugin laneway_nixl_plugin = {
    .api_version = 1,
    .create = [](const nixlBackendInitParams *init) -> nixlBackendEngine * { return new LanewayEngine(*init); },
    .destroy = [](nixlBackendEngine *engine) { delete engine; },
    .name = [] { return "LANEWAY"; },
    .version = laneway_nixl_version,
    .options = [] { return Params{{"staging", ""}}; },
    .memory_types = memory_types,
};
