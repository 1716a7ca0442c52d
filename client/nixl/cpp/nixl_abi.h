// The binary interface between NIXL and a backend. No package ships NIXL's headers, so it is declared here, with only
// what fixes a layout or a calling convention. src/version.rs lists the releases that it fits.
//
// Types and virtual functions have NIXL's names, so that test_nixl_abi.py can compare the vtable with the installed one.
#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

static_assert(_GLIBCXX_USE_CXX11_ABI, "NIXL uses libstdc++ with its C++11 strings");

// src/status.rs has the other statuses.
enum nixl_status_t : int { NIXL_SUCCESS = 0, NIXL_ERR_BACKEND = -3, NIXL_ERR_NOT_SUPPORTED = -9 };
enum nixl_mem_t : unsigned { DRAM_SEG = 0, VRAM_SEG = 1 };
enum nixl_xfer_op_t : unsigned { NIXL_READ = 0, NIXL_WRITE = 1 };

// NIXL only keeps pointers to these two, and hands them back.
struct nixlBackendMD;
struct nixlBackendReqH;

// These occur only in functions that this backend does not offer.
struct nixlRemoteMetaDesc;
struct nixlAgentOptionalArgs;
enum class nixl_cost_t;

using Params = std::unordered_map<std::string, std::string>;
using MemoryTypes = std::vector<nixl_mem_t>;
using Notifications = std::vector<std::pair<std::string, std::string>>;

struct nixlBlobDesc {
    uintptr_t address;
    size_t len;
    uint64_t device;
    std::string blob;
};

struct nixlMetaDesc {
    uintptr_t address;
    size_t len;
    uint64_t device;
    nixlBackendMD *region;
};

template <class Descriptor> struct nixlDescList {
    const void *vtable;
    nixl_mem_t type;
    std::vector<Descriptor> descriptors;
};
using Descriptors = nixlDescList<nixlMetaDesc>;

// These two are only read through NIXL's pointers, so the fields that follow in them are left out.
struct nixlBackendOptionalArgs {
    std::string notification;
    bool has_notification;
};

struct nixlBackendInitParams {
    std::string agent;
    std::string backend;
    const Params *params;
};

class nixlBackendEngine {
  public:
    explicit nixlBackendEngine(const nixlBackendInitParams &init)
        : backend(init.backend), params(*init.params), agent(init.agent) {}

    virtual ~nixlBackendEngine() = default;
    virtual bool supportsRemote() const = 0;
    virtual bool supportsLocal() const = 0;
    virtual bool supportsNotif() const = 0;
    virtual MemoryTypes getSupportedMems() const = 0;
    virtual nixl_status_t registerMem(const nixlBlobDesc &, const nixl_mem_t &, nixlBackendMD *&) = 0;
    virtual nixl_status_t deregisterMem(nixlBackendMD *) = 0;
    virtual nixl_status_t connect(const std::string &) = 0;
    virtual nixl_status_t disconnect(const std::string &) = 0;
    virtual nixl_status_t unloadMD(nixlBackendMD *) = 0;
    virtual nixl_status_t prepXfer(const nixl_xfer_op_t &, const Descriptors &, const Descriptors &, const std::string &,
                                   nixlBackendReqH *&, const nixlBackendOptionalArgs *) const = 0;
    virtual nixl_status_t postXfer(const nixl_xfer_op_t &, const Descriptors &, const Descriptors &, const std::string &,
                                   nixlBackendReqH *&, const nixlBackendOptionalArgs *) const = 0;
    virtual nixl_status_t checkXfer(nixlBackendReqH *) const = 0;
    virtual nixl_status_t releaseReqH(nixlBackendReqH *) const = 0;
    virtual nixl_status_t prepMemView(const nixlDescList<nixlRemoteMetaDesc> &, void *&,
                                      const nixlBackendOptionalArgs *) const {
        return NIXL_ERR_NOT_SUPPORTED;
    }
    virtual nixl_status_t prepMemView(const Descriptors &, void *&, const nixlBackendOptionalArgs *) const {
        return NIXL_ERR_NOT_SUPPORTED;
    }
    virtual void releaseMemView(void *) const {}
    virtual nixl_status_t getPublicData(const nixlBackendMD *, std::string &) const = 0;
    virtual nixl_status_t getConnInfo(std::string &) const = 0;
    virtual nixl_status_t loadRemoteConnInfo(const std::string &, const std::string &) = 0;
    virtual nixl_status_t loadRemoteMD(const nixlBlobDesc &, const nixl_mem_t &, const std::string &,
                                       nixlBackendMD *&) = 0;
    virtual nixl_status_t loadLocalMD(nixlBackendMD *, nixlBackendMD *&) = 0;
    virtual nixl_status_t getNotifs(Notifications &) = 0;
    virtual nixl_status_t genNotif(const std::string &, const std::string &) const = 0;
    virtual nixl_status_t queryMem(const nixlDescList<nixlBlobDesc> &, std::vector<std::optional<Params>> &) const {
        return NIXL_ERR_NOT_SUPPORTED;
    }
    virtual nixl_status_t estimateXferCost(const nixl_xfer_op_t &, const Descriptors &, const Descriptors &,
                                           const std::string &, nixlBackendReqH *const &, std::chrono::microseconds &,
                                           std::chrono::microseconds &, nixl_cost_t &,
                                           const nixlAgentOptionalArgs *) const {
        return NIXL_ERR_NOT_SUPPORTED;
    }

    // NIXL's inline functions reach these by their offsets. The list of events always stays empty.
    std::string backend;
    Params params;
    std::vector<char> telemetry_events;
    std::mutex telemetry_mutex;
    bool init_failed = false;
    std::string agent;
    bool has_telemetry = false;
};

struct nixlBackendPlugin {
    int api_version;
    nixlBackendEngine *(*create)(const nixlBackendInitParams *);
    void (*destroy)(nixlBackendEngine *);
    const char *(*name)();
    const char *(*version)();
    Params (*options)();
    MemoryTypes (*memory_types)();
};
