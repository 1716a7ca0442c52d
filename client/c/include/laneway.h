// The C API of Laneway. It is generated from client/c/src, so do not edit it.
//
// Statuses. A function that fails returns a status other than LANEWAY_OK, has started nothing, and has set none of its
// results. laneway_last_error() then says why. A handle that is zero, freed, of another kind or of a parent process
// gives LANEWAY_INVALID_HANDLE.
//
// Ownership. Handles are numbers, which may be copied. You own each that you are given, until you pass it to the
// function that frees it. laneway_leave() frees all that are left of a member. Strings, bodies, ranges and options are
// copied before the function returns. Registered memory is not: see laneway_register(). Pointers that you are given
// belong to the handle that their comment names.
//
// Operations. A function that takes laneway_op_options starts an operation, and never blocks. Each operation ends by its
// deadline, with exactly one completion, which laneway_poll() gives. Pass that completion's op to laneway_op_free().
//
// Threads. Every function may be called from any thread, and from many at once.

#ifndef LANEWAY_H
#define LANEWAY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// As a timeout: there is none.
#define LANEWAY_FOREVER 18446744073709551615ull

// A flag of laneway_join(): take local_rank. The default is LANEWAY_LOCAL_RANK, else LOCAL_RANK, else 0.
#define LANEWAY_JOIN_LOCAL_RANK 1

// A flag of laneway_join(): take the lowest local rank that is free.
#define LANEWAY_JOIN_ANY_LOCAL_RANK 2

// A flag of laneway_join(): peers keep waiting for this member until laneway_ready().
#define LANEWAY_JOIN_NOT_READY 4

// A flag of laneway_register(): the memory is never written to.
#define LANEWAY_MEMORY_READ_ONLY 1

// A flag of laneway_register_cuda(): where lanes cannot reach its dma-buf, it is copied through pinned host memory.
#define LANEWAY_MEMORY_STAGING 2

// A flag of laneway_export_memory(): peers may write, as well as read.
#define LANEWAY_EXPORT_WRITABLE 1

// How a function or an operation ended. Later releases may add values.
typedef enum {
    LANEWAY_OK = 0,
    // A pointer is null, a string is not UTF-8, or a flag is unknown.
    LANEWAY_INVALID_ARGUMENT = 1,
    // A handle or a peer's id is zero, freed, of another kind, of another member or of a parent process.
    LANEWAY_INVALID_HANDLE = 2,
    // The operation's completion has not been polled yet.
    LANEWAY_IN_PROGRESS = 3,
    // A bug of Laneway's.
    LANEWAY_INTERNAL = 4,
    // The deadline passed.
    LANEWAY_TIMEOUT = 5,
    // The operation was cancelled, or the member has left.
    LANEWAY_CANCELLED = 6,
    // That incarnation of the peer has left, crashed or been replaced.
    LANEWAY_PEER_GONE = 7,
    // The operation is over, but its memory may still be touched. Never free or reuse that memory.
    LANEWAY_UNFENCED = 8,
    // The export has been revoked, or has expired.
    LANEWAY_REVOKED = 9,
    // A range overflows, leaves the memory or the export, or overlaps another where it would be written to.
    LANEWAY_OUT_OF_RANGE = 10,
    // The peer takes no new calls.
    LANEWAY_DRAINING = 11,
    // The transport, the pod's set-up, an export's handle or its rights do not allow this.
    LANEWAY_DENIED = 12,
    // A live member holds the rank.
    LANEWAY_RANK_TAKEN = 13,
    // A size or a count is over its limit.
    LANEWAY_LIMIT_EXCEEDED = 14,
    // The agent, the peer or the GPU cannot do this.
    LANEWAY_UNSUPPORTED = 15,
    // The peer's handler failed the request, or freed it unanswered.
    LANEWAY_REMOTE = 16,
} laneway_status;

// What a completion is about. Later releases may add values, which come only from new functions.
typedef enum {
    // An operation of yours has ended, and so has laneway_serve() or laneway_watch_peers() if it was one of those.
    LANEWAY_ENDED = 0,
    // A peer has made a call. Answer it with laneway_reply() or laneway_fail().
    LANEWAY_REQUEST = 1,
    // The peer can be called.
    LANEWAY_EVENT_READY = 2,
    // The peer takes no new calls.
    LANEWAY_EVENT_DRAINING = 3,
    // The peer has left, crashed or been replaced. This is final.
    LANEWAY_EVENT_GONE = 4,
    // Nothing moves to or from the peer for now. Operations wait, and need no action.
    LANEWAY_EVENT_DOWN = 5,
    // Operations move, for the first time or again.
    LANEWAY_EVENT_UP = 6,
} laneway_kind;

// Null means all zeros, which are the defaults.
typedef struct {
    // The default is LANEWAY_SOCKET, else /run/laneway/agent.sock.
    const char *socket;
    // What the lanes should be close to: "cuda:3", a PCI address or "numa:1".
    const char *near;
    // How long to wait for the agent, and for the transport to exist. The default is a minute.
    uint64_t timeout_ms;
    // Which of its pod's processes this is. It needs LANEWAY_JOIN_LOCAL_RANK.
    uint32_t local_rank;
    uint32_t flags;
} laneway_join_options;

// A process's place in a transport, from laneway_join(). Free it with laneway_leave().
typedef struct {
    uint64_t id;
} laneway_member;

// One incarnation of a member. It needs no freeing: functions take its id.
typedef struct {
    // A successor of the same role and rank has another.
    uint64_t id;
    // It belongs to your laneway_member.
    const char *role;
    uint32_t rank;
} laneway_peer;

// For any operation. Null means all zeros.
typedef struct {
    // It comes back in the completion.
    uint64_t user_data;
    // Zero means the Transport's requestTimeout. See also LANEWAY_FOREVER.
    uint64_t timeout_ms;
} laneway_op_options;

// An operation, or a request or event that has arrived. Free it with laneway_op_free().
typedef struct {
    uint64_t id;
} laneway_op;

// An entry of a member's completion queue. A field that does not apply is zero.
typedef struct {
    // It owns body and error. Pass it to laneway_op_free(), unless you answer it.
    laneway_op op;
    // What the operation was started with.
    uint64_t user_data;
    laneway_kind kind;
    laneway_status status;
    // Why it failed, and what to do. It is never null.
    const char *error;
    // Of a reply, a request or a message. It has no particular alignment.
    const void *body;
    size_t body_len;
    // The peer that was found, that sent the message or the request, or that the event is about.
    laneway_peer peer;
    // A message's tag, or the opcode of a request.
    uint64_t tag;
    // How much of a read or write was finished, also if it failed.
    uint64_t bytes_moved;
    // With LANEWAY_REMOTE: the code that was given to laneway_fail().
    uint32_t code;
    // After a failure: false only if the operation has had no effect, so that it is safe to start it again.
    bool may_have_run;
} laneway_completion;

// Memory that can be read into, written from and exported. Free it with laneway_memory_free().
typedef struct {
    uint64_t id;
} laneway_memory;

// Null means all zeros: any peer that has the handle may read, until it is revoked.
typedef struct {
    // If not zero, only this peer may use it.
    uint64_t to;
    // If not zero, it ends after this long. It must be revoked all the same.
    uint64_t ttl_ms;
    uint32_t flags;
} laneway_export_options;

// Memory that peers can reach. Free it with laneway_revoke().
typedef struct {
    uint64_t id;
} laneway_export;

// Bytes to move, by their offsets in the export and in your memory.
typedef struct {
    uint64_t remote;
    uint64_t local;
    uint64_t len;
} laneway_range;

// A tagged message for the export's owner, which is sent once, after all the data of its write is in place.
typedef struct {
    uint64_t tag;
    const void *body;
    size_t body_len;
} laneway_notify;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Why this thread's last failed call failed, and what to do. It is never null, and lasts until the next one fails.
const char *laneway_last_error(void);

// The library's version, such as "0.1.0", in a static string.
const char *laneway_version(void);

// Joins the transport of that name in the pod's namespace. It blocks until the agent has admitted the process.
laneway_status laneway_join(const char *transport, const laneway_join_options *options, laneway_member *member);

// Tells this member's own id, role and rank. It can call itself by that id.
laneway_status laneway_self(laneway_member member, laneway_peer *peer);

// Lets peers find a member that joined with LANEWAY_JOIN_NOT_READY.
laneway_status laneway_ready(laneway_member member);

// Refuses new calls with LANEWAY_DRAINING, for good. The operation ends when every request that had arrived is answered.
// Here and everywhere, `op` may be null: it is needed only to cancel.
laneway_status laneway_drain(laneway_member member,
                             const laneway_op_options *options,
                             laneway_op *op);

// Leaves the transport, and frees the member with all its handles and all that they own. Operations in progress are
// cancelled and give no completion. It blocks, for 5 s at most, until the agent has given back all memory; to be sure
// of that for memory of a GPU, poll the completions of its operations and revokes first.
laneway_status laneway_leave(laneway_member member);

// Takes up to `capacity` completions, and sets `count`. It waits for the first for up to `wait_ms`, which may be zero
// or LANEWAY_FOREVER. If there is none, it succeeds with a count of zero. A signal does not end the wait.
laneway_status laneway_poll(laneway_member member,
                            laneway_completion *completions,
                            size_t capacity,
                            uint64_t wait_ms,
                            size_t *count);

// Gives a descriptor for poll or epoll, which is readable when laneway_poll() may have a completion. It belongs to the
// member: do not read, write or close it. With EPOLLET, call laneway_poll() until its count is zero.
laneway_status laneway_poll_fd(laneway_member member, int *fd);

// Asks for an operation to end with LANEWAY_CANCELLED, unless it has ended. Its completion still comes, once its
// memory is free. A call that has been sent may still run. laneway_serve() and laneway_watch_peers() end with LANEWAY_OK.
laneway_status laneway_cancel(laneway_op op);

// Frees a completion's op, with its body and error. That fails a request which has not been answered.
// Before the completion has been polled, this gives LANEWAY_IN_PROGRESS.
laneway_status laneway_op_free(laneway_op op);

// Waits until the member of that role and rank is ready. The completion has the peer.
laneway_status laneway_find_peer(laneway_member member,
                                 const char *role,
                                 uint32_t rank,
                                 const laneway_op_options *options,
                                 laneway_op *op);

// Lists the peers of a role that are ready now, in order of rank. `count` is how many there are, even beyond `capacity`.
laneway_status laneway_peers(laneway_member member,
                             const char *role,
                             laneway_peer *peers,
                             size_t capacity,
                             size_t *count);

// Gives a completion for each event of any peer from now on, after LANEWAY_EVENT_READY for each that is ready. Each has
// an op of its own. This operation itself ends when it is cancelled, or with the reason why the membership has ended.
laneway_status laneway_watch_peers(laneway_member member, uint64_t user_data, laneway_op *op);

// Calls a peer. `opcode` is yours to define, and a body may have up to 1 GiB. The completion has the reply.
// A call that succeeds ran exactly once. Calls are unordered, and any number may be in flight.
laneway_status laneway_call(laneway_member member,
                            uint64_t peer,
                            uint32_t opcode,
                            const void *body,
                            size_t body_len,
                            const laneway_op_options *options,
                            laneway_op *op);

// Gives a LANEWAY_REQUEST completion for each call of any peer from now on. Each has an op of its own. This operation
// itself ends when it is cancelled, when the member has drained, or with the reason why the membership has ended.
laneway_status laneway_serve(laneway_member member, uint64_t user_data, laneway_op *op);

// Answers a request, and frees its op. `body` may lie in the request's own. It never blocks.
// With LANEWAY_LIMIT_EXCEEDED the op is freed too, and the call has failed.
laneway_status laneway_reply(laneway_op request, const void *body, size_t body_len);

// Fails a request with LANEWAY_REMOTE, and frees its op.
laneway_status laneway_fail(laneway_op request, uint32_t code, const char *text);

// Sends a tagged message. Those to one peer arrive once and in order. It ends when the peer's library has the message.
laneway_status laneway_send(laneway_member member,
                            uint64_t peer,
                            uint64_t tag,
                            const void *body,
                            size_t body_len,
                            const laneway_op_options *options,
                            laneway_op *op);

// Waits for a message whose tag agrees with `tag` in the bits of `mask`, from `peer`, or from any if that is zero.
// The completion has the body, the whole tag and the sender.
laneway_status laneway_recv(laneway_member member,
                            uint64_t peer,
                            uint64_t tag,
                            uint64_t mask,
                            const laneway_op_options *options,
                            laneway_op *op);

// Takes `len` bytes from the member's pool, which lanes reach with no copy. They hold whatever it last had there.
// `address` belongs to `memory`.
laneway_status laneway_alloc(laneway_member member, size_t len, void **address, laneway_memory *memory);

// Takes memory of your own, which is copied a piece at a time. It stays yours, and Laneway touches it only for an
// operation or an export. Keep it mapped until the completions of all its operations and revokes have been polled.
laneway_status laneway_register(laneway_member member,
                                const void *address,
                                size_t len,
                                uint32_t flags,
                                laneway_memory *memory);

// Like laneway_register(), for a CUDA device pointer. Lanes reach it by its dma-buf, which needs the Verbs provider.
// Nothing waits for your streams: synchronize them before you start an operation or tell a peer of new data.
laneway_status laneway_register_cuda(laneway_member member,
                                     uint64_t address,
                                     size_t len,
                                     uint32_t flags,
                                     laneway_memory *memory);

// Makes one memory of the bytes of several in a row, so that one transfer, notify or export covers them all.
// The parts keep their own handles, which may be freed at once.
laneway_status laneway_memory_list(laneway_member member,
                                   const laneway_memory *parts,
                                   size_t count,
                                   laneway_memory *memory);

// Frees the handle. Operations, exports and lists that have the memory go on, and the pool gets its bytes back after those.
laneway_status laneway_memory_free(laneway_memory memory);

// Lets peers reach memory. `handle` is the bytes to send to them, and belongs to `exported`. They hold no key or
// address, and stay good through rebuilds and agent restarts. The program takes no part in the transfers.
laneway_status laneway_export_memory(laneway_memory memory,
                                     const laneway_export_options *options,
                                     const void **handle,
                                     size_t *handle_len,
                                     laneway_export *exported);

// Frees an export. The operation ends once no peer can touch the memory. Their unfinished transfers fail with
// LANEWAY_REVOKED, and a peer that does not answer is cut off within a second.
laneway_status laneway_revoke(laneway_export exported, const laneway_op_options *options, laneway_op *op);

// Fills ranges of `memory` from the export that `handle` names, in no particular order. Leave them alone until the
// completion. A transfer that is refused for its handle, ranges or rights says so there, and has touched no memory.
laneway_status laneway_read(laneway_memory memory,
                            const void *handle,
                            size_t handle_len,
                            const laneway_range *ranges,
                            size_t count,
                            const laneway_op_options *options,
                            laneway_op *op);

// Like laneway_read(), the other way. `notify` may be null. A write that fails may have landed in part, and more of it
// may land until the export is revoked.
laneway_status laneway_write(laneway_memory memory,
                             const void *handle,
                             size_t handle_len,
                             const laneway_range *ranges,
                             size_t count,
                             const laneway_notify *notify,
                             const laneway_op_options *options,
                             laneway_op *op);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* LANEWAY_H */
