// The C API's behaviours, one for each name. It joins as both roles: api NAME PS_SOCKET TRAINER_SOCKET
#include <assert.h>
#include <laneway.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define OK(call) EXPECT(call, LANEWAY_OK, "")
#define EXPECT(call, status, words) expect(__LINE__, call, status, words)
#define INVALID_HANDLE(call) EXPECT(call, LANEWAY_INVALID_HANDLE, "")
#define IS_NULL(call, name) EXPECT(call, LANEWAY_INVALID_ARGUMENT, name " is ")

static laneway_member ps, trainer;
static uint64_t to_ps;
static const char *trainer_socket;

static void expect(int line, laneway_status status, laneway_status expected, const char *words) {
    if (status == expected && strstr(laneway_last_error(), words)) return;
    fprintf(stderr, "line %d: status %d, \"%s\"\n", line, status, laneway_last_error());
    abort();
}

static laneway_completion next(laneway_member me, laneway_status status) {
    laneway_completion done;
    size_t count;
    OK(laneway_poll(me, &done, 1, 120000, &count));
    assert(count == 1);
    if (done.status != status) fprintf(stderr, "status %d, \"%s\"\n", done.status, done.error);
    assert(done.status == status && (status == LANEWAY_OK) == (done.error[0] == 0));
    return done;
}

static bool is_readable(laneway_member me, int wait_ms) {
    struct pollfd queue = {.events = POLLIN};
    OK(laneway_poll_fd(me, &queue.fd));
    return poll(&queue, 1, wait_ms) == 1;
}

static void wrong_handles(void) {
    laneway_memory memory, freed;
    laneway_peer peer;
    void *address;
    size_t count;
    OK(laneway_alloc(ps, 8, &address, &freed));
    OK(laneway_memory_free(freed));
    OK(laneway_alloc(ps, 8, &address, &memory));
    laneway_member left;
    laneway_memory orphan;
    OK(laneway_join("embeddings", &(laneway_join_options){.socket = trainer_socket, .flags = LANEWAY_JOIN_ANY_LOCAL_RANK}, &left));
    OK(laneway_alloc(left, 8, &address, &orphan));
    OK(laneway_leave(left));

    uint64_t wrong[] = {0, 1, UINT64_MAX, (uintptr_t)&memory, freed.id, left.id, orphan.id};
    for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++) {
        laneway_member member = {wrong[i]};
        laneway_op op = {wrong[i]};
        laneway_memory other = {wrong[i]};
        laneway_export exported = {wrong[i]};
        laneway_completion done;
        const void *handle;
        int fd;
        INVALID_HANDLE(laneway_self(member, &peer));
        INVALID_HANDLE(laneway_ready(member));
        INVALID_HANDLE(laneway_drain(member, NULL, NULL));
        INVALID_HANDLE(laneway_leave(member));
        INVALID_HANDLE(laneway_find_peer(member, "ps", 0, NULL, NULL));
        INVALID_HANDLE(laneway_peers(member, "ps", NULL, 0, &count));
        INVALID_HANDLE(laneway_watch_peers(member, 0, NULL));
        INVALID_HANDLE(laneway_call(member, to_ps, 0, NULL, 0, NULL, NULL));
        INVALID_HANDLE(laneway_call(trainer, wrong[i], 0, NULL, 0, NULL, NULL));
        INVALID_HANDLE(laneway_serve(member, 0, NULL));
        INVALID_HANDLE(laneway_send(member, to_ps, 0, NULL, 0, NULL, NULL));
        INVALID_HANDLE(laneway_recv(member, 0, 0, 0, NULL, NULL));
        INVALID_HANDLE(laneway_alloc(member, 8, &address, &other));
        INVALID_HANDLE(laneway_register(member, &fd, sizeof fd, 0, &other));
        INVALID_HANDLE(laneway_register_cuda(member, 4096, 8, 0, &other));
        INVALID_HANDLE(laneway_memory_list(ps, &other, 1, &other));
        INVALID_HANDLE(laneway_poll(member, &done, 1, 0, &count));
        INVALID_HANDLE(laneway_poll_fd(member, &fd));
        INVALID_HANDLE(laneway_reply(op, NULL, 0));
        INVALID_HANDLE(laneway_fail(op, 0, ""));
        INVALID_HANDLE(laneway_cancel(op));
        INVALID_HANDLE(laneway_op_free(op));
        INVALID_HANDLE(laneway_memory_free(other));
        INVALID_HANDLE(laneway_export_memory(other, NULL, &handle, &count, &exported));
        INVALID_HANDLE(laneway_read(other, NULL, 0, NULL, 0, NULL, NULL));
        INVALID_HANDLE(laneway_write(other, NULL, 0, NULL, 0, NULL, NULL, NULL));
        INVALID_HANDLE(laneway_revoke(exported, NULL, NULL));
    }
    EXPECT(laneway_leave((laneway_member){memory.id}), LANEWAY_INVALID_HANDLE, "another kind");
    EXPECT(laneway_memory_list(trainer, &memory, 1, &freed), LANEWAY_INVALID_HANDLE, "another member");
    EXPECT(laneway_call(ps, to_ps, 0, NULL, 0, NULL, NULL), LANEWAY_INVALID_HANDLE, "no peer");
    OK(laneway_memory_free(memory));

    pid_t child = fork();
    if (child == 0) _exit(laneway_leave(ps) != LANEWAY_INVALID_HANDLE);
    int status;
    assert(waitpid(child, &status, 0) == child && status == 0);
    OK(laneway_self(ps, &peer));
}

static void wrong_arguments(void) {
    laneway_member member;
    laneway_memory memory;
    size_t count;
    IS_NULL(laneway_join(NULL, NULL, &member), "transport");
    IS_NULL(laneway_join("embeddings", NULL, NULL), "member");
    IS_NULL(laneway_self(ps, NULL), "peer");
    IS_NULL(laneway_find_peer(ps, NULL, 0, NULL, NULL), "role");
    IS_NULL(laneway_peers(ps, "trainer", NULL, 1, &count), "peers");
    IS_NULL(laneway_call(trainer, to_ps, 0, NULL, 1, NULL, NULL), "body");
    IS_NULL(laneway_send(trainer, to_ps, 0, "", SIZE_MAX, NULL, NULL), "body");
    IS_NULL(laneway_alloc(ps, 8, NULL, &memory), "address");
    IS_NULL(laneway_poll(ps, NULL, 1, 0, &count), "completions");
    EXPECT(laneway_join("\xff", NULL, &member), LANEWAY_INVALID_ARGUMENT, "UTF-8");
    EXPECT(laneway_join("x", &(laneway_join_options){.flags = 64}, &member), LANEWAY_INVALID_ARGUMENT, "0x40");
    EXPECT(laneway_join("x", &(laneway_join_options){.local_rank = 1}, &member), LANEWAY_INVALID_ARGUMENT, "needs");
    EXPECT(laneway_join("x", &(laneway_join_options){.socket = "/absent"}, &member), LANEWAY_DENIED, "LANEWAY_SOCKET");
    EXPECT(laneway_join("embeddings", &(laneway_join_options){.socket = trainer_socket}, &member), LANEWAY_RANK_TAKEN, "");
    EXPECT(laneway_register(ps, NULL, 1, 0, &memory), LANEWAY_INVALID_ARGUMENT, "cannot be");
    EXPECT(laneway_register(ps, &count, SIZE_MAX, 0, &memory), LANEWAY_INVALID_ARGUMENT, "cannot be");
    EXPECT(laneway_register_cuda(ps, 4096, 8, 0, &memory), LANEWAY_UNSUPPORTED, "GPU");
    assert(!is_readable(ps, 0) && !is_readable(trainer, 0));
}

static void calls(void) {
    enum { LARGE = 3 << 20 };
    char *large = memset(malloc(LARGE), 'x', LARGE);
    laneway_op serving;
    OK(laneway_serve(ps, 5, &serving));
    OK(laneway_call(trainer, to_ps, 9, large, LARGE, &(laneway_op_options){.user_data = 1}, NULL));
    free(large);
    laneway_completion request = next(ps, LANEWAY_OK);
    assert(request.kind == LANEWAY_REQUEST && request.user_data == 5 && request.tag == 9);
    assert(!strcmp(request.peer.role, "trainer") && request.op.id != serving.id);
    OK(laneway_reply(request.op, request.body, request.body_len));
    INVALID_HANDLE(laneway_reply(request.op, NULL, 0));
    laneway_completion reply = next(trainer, LANEWAY_OK);
    assert(reply.user_data == 1 && reply.body_len == LARGE && ((const char *)reply.body)[LARGE - 1] == 'x');
    EXPECT(laneway_reply(reply.op, NULL, 0), LANEWAY_INVALID_HANDLE, "LANEWAY_REQUEST");
    OK(laneway_op_free(reply.op));

    // Short bodies stay where their completions say, however many are held.
    enum { SHORT = 8 };
    laneway_completion held[SHORT];
    for (uint64_t i = 0; i < SHORT; i++) {
        uint64_t words[] = {~i, i};
        OK(laneway_call(trainer, to_ps, 0, words, sizeof words, &(laneway_op_options){.user_data = i}, NULL));
        held[i] = next(ps, LANEWAY_OK);
    }
    for (int i = 0; i < SHORT; i++) OK(laneway_reply(held[i].op, (const char *)held[i].body + 8, 8));
    for (int i = 0; i < SHORT; i++) held[i] = next(trainer, LANEWAY_OK);
    for (int i = 0; i < SHORT; i++) assert(held[i].body_len == 8 && !memcmp(held[i].body, &held[i].user_data, 8));

    OK(laneway_call(trainer, to_ps, 0, NULL, 0, NULL, NULL));
    OK(laneway_fail(next(ps, LANEWAY_OK).op, 42, "no such row"));
    reply = next(trainer, LANEWAY_REMOTE);
    assert(reply.code == 42 && reply.may_have_run && strstr(reply.error, "no such row"));
    OK(laneway_call(trainer, to_ps, 0, NULL, 0, NULL, NULL));
    OK(laneway_op_free(next(ps, LANEWAY_OK).op));
    next(trainer, LANEWAY_REMOTE);

    OK(laneway_drain(ps, NULL, NULL));
    uint64_t ended[] = {next(ps, LANEWAY_OK).op.id, next(ps, LANEWAY_OK).op.id};
    assert((ended[0] == serving.id) != (ended[1] == serving.id));
    OK(laneway_call(trainer, to_ps, 0, NULL, 0, NULL, NULL));
    assert(!next(trainer, LANEWAY_DRAINING).may_have_run);
}

static void cancel_and_deadline(void) {
    laneway_op op;
    OK(laneway_recv(ps, 0, 1, UINT64_MAX, &(laneway_op_options){.timeout_ms = LANEWAY_FOREVER}, &op));
    assert(!is_readable(ps, 0));
    EXPECT(laneway_op_free(op), LANEWAY_IN_PROGRESS, "laneway_cancel");
    OK(laneway_cancel(op));
    assert(is_readable(ps, 0) && next(ps, LANEWAY_CANCELLED).op.id == op.id && !is_readable(ps, 0));
    OK(laneway_cancel(op));
    OK(laneway_op_free(op));

    OK(laneway_recv(ps, 0, 1, UINT64_MAX, &(laneway_op_options){.timeout_ms = 1}, NULL));
    assert(is_readable(ps, 120000));
    next(ps, LANEWAY_TIMEOUT);
    OK(laneway_serve(ps, 0, &op));
    OK(laneway_cancel(op));
    assert(next(ps, LANEWAY_OK).op.id == op.id);
    laneway_completion done;
    size_t count = 9;
    OK(laneway_poll(ps, &done, 1, 1, &count));
    assert(count == 0);
}

static void peers(void) {
    laneway_peer listed;
    size_t count;
    OK(laneway_peers(trainer, "ps", NULL, 0, &count));
    assert(count == 1);
    OK(laneway_peers(trainer, "ps", &listed, 1, &count));
    assert(listed.id == to_ps && listed.rank == 0);
    OK(laneway_watch_peers(trainer, 3, NULL));
    laneway_completion event = next(trainer, LANEWAY_OK);
    assert(event.kind == LANEWAY_EVENT_READY && event.user_data == 3 && event.peer.id == to_ps);
    OK(laneway_leave(ps));
    ps.id = 0;
    while (next(trainer, LANEWAY_OK).kind != LANEWAY_EVENT_GONE) {}
    OK(laneway_send(trainer, to_ps, 0, NULL, 0, NULL, NULL));
    next(trainer, LANEWAY_PEER_GONE);
}

static void transfers(void) {
    static const char fixed[] = "read only";
    char first[4] = "", second[5] = "";
    laneway_memory source, parts[2], list;
    laneway_export exported, refused;
    const void *handle;
    size_t len;
    OK(laneway_register(ps, fixed, 9, LANEWAY_MEMORY_READ_ONLY, &source));
    laneway_export_options writable = {.flags = LANEWAY_EXPORT_WRITABLE};
    EXPECT(laneway_export_memory(source, &writable, &handle, &len, &refused), LANEWAY_DENIED, "read-only");
    OK(laneway_export_memory(source, NULL, &handle, &len, &exported));
    OK(laneway_memory_free(source));
    OK(laneway_register(trainer, first, sizeof first, 0, &parts[0]));
    OK(laneway_register(trainer, second, sizeof second, 0, &parts[1]));
    OK(laneway_memory_list(trainer, parts, 2, &list));

    laneway_range ranges[] = {{.remote = 5, .local = 0, .len = 4}, {.remote = 0, .local = 4, .len = 5}, {9, 0, 1}};
    OK(laneway_read(list, handle, len, ranges, 2, NULL, NULL));
    assert(next(trainer, LANEWAY_OK).bytes_moved == 9 && !memcmp(first, "only", 4) && !memcmp(second, "read ", 5));
    OK(laneway_read(list, handle, len, ranges, 3, NULL, NULL));
    assert(strstr(next(trainer, LANEWAY_OUT_OF_RANGE).error, "range 2"));
    OK(laneway_write(list, handle, len, ranges, 2, NULL, NULL, NULL));
    next(trainer, LANEWAY_DENIED);
    OK(laneway_read(list, handle, len - 1, ranges, 2, NULL, NULL));
    next(trainer, LANEWAY_DENIED);

    void *kept = memcpy(malloc(len), handle, len);
    OK(laneway_revoke(exported, NULL, NULL));
    next(ps, LANEWAY_OK);
    OK(laneway_read(list, kept, len, ranges, 2, NULL, NULL));
    next(trainer, LANEWAY_REVOKED);
    free(kept);
}

enum { THREADS = 4, EACH = 2000 };

static void *echo_until_left(void *unused) {
    laneway_completion done[8];
    size_t count;
    laneway_status status;
    while ((status = laneway_poll(ps, done, 8, LANEWAY_FOREVER, &count)) == LANEWAY_OK)
        for (size_t i = 0; i < count; i++)
            if (done[i].kind == LANEWAY_REQUEST) OK(laneway_reply(done[i].op, done[i].body, done[i].body_len));
    INVALID_HANDLE(status);
    return unused;
}

static _Atomic int completed[THREADS * EACH];

// Each thread takes whichever completion comes next, which need not be its own.
static void *call_many(void *thread) {
    for (uint64_t n = (uintptr_t)thread * EACH, end = n + EACH; n < end; n++) {
        OK(laneway_call(trainer, to_ps, 0, &n, sizeof n, &(laneway_op_options){.user_data = n}, NULL));
        laneway_completion reply = next(trainer, LANEWAY_OK);
        assert(!memcmp(reply.body, &reply.user_data, sizeof n) && completed[reply.user_data]++ == 0);
        OK(laneway_op_free(reply.op));
    }
    return NULL;
}

static void threads(void) {
    pthread_t servers[THREADS], callers[THREADS];
    OK(laneway_serve(ps, 0, NULL));
    for (uintptr_t i = 0; i < THREADS; i++) {
        pthread_create(&servers[i], NULL, echo_until_left, NULL);
        pthread_create(&callers[i], NULL, call_many, (void *)i);
    }
    for (int i = 0; i < THREADS; i++) pthread_join(callers[i], NULL);
    OK(laneway_leave(ps));
    for (int i = 0; i < THREADS; i++) pthread_join(servers[i], NULL);
    ps.id = 0;
}

static laneway_member leaving;

static void leave_with_an_export(void) {
    void *address;
    const void *handle;
    size_t len;
    laneway_memory memory;
    laneway_export exported;
    OK(laneway_alloc(leaving, 1 << 20, &address, &memory));
    OK(laneway_export_memory(memory, NULL, &handle, &len, &exported));
    OK(laneway_leave(leaving));
}

// By then the thread's own variables are gone.
static void at_exit(void) {
    leaving = ps;
    ps.id = 0;
    atexit(leave_with_an_export);
}

#define BEHAVIOUR(name) {#name, name}

int main(int argc, char **argv) {
    const struct { const char *name; void (*run)(void); } behaviours[] = {
        BEHAVIOUR(wrong_handles), BEHAVIOUR(wrong_arguments), BEHAVIOUR(calls), BEHAVIOUR(cancel_and_deadline),
        BEHAVIOUR(peers), BEHAVIOUR(transfers), BEHAVIOUR(threads), BEHAVIOUR(at_exit),
    };
    assert(argc == 4);
    trainer_socket = argv[3];
    OK(laneway_join("embeddings", &(laneway_join_options){.socket = argv[2], .flags = LANEWAY_JOIN_NOT_READY}, &ps));
    OK(laneway_join("embeddings", &(laneway_join_options){.socket = argv[3], .flags = LANEWAY_JOIN_LOCAL_RANK}, &trainer));
    OK(laneway_find_peer(trainer, "ps", 0, NULL, NULL));
    assert(!is_readable(trainer, 0));
    OK(laneway_ready(ps));
    to_ps = next(trainer, LANEWAY_OK).peer.id;
    for (size_t i = 0; i < sizeof behaviours / sizeof *behaviours; i++) {
        if (strcmp(behaviours[i].name, argv[1])) continue;
        behaviours[i].run();
        printf("%s passed with %s\n", argv[1], laneway_version());
    }
    if (ps.id) OK(laneway_leave(ps));
    OK(laneway_leave(trainer));
}
