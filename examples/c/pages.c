// Both roles of the README's Transport. The ps lends pages of its own memory. The trainer asks for their handle with a
// call, writes two of them, and reads one back.
//
//   cc pages.c $(pkg-config --cflags --libs laneway) -o pages
//   laneway run -f job.yaml ps=./pages trainer=./pages
#include <laneway.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PAGE = 1 << 20, PAGES = 8, GET_HANDLE = 1, WRITTEN = 7 };

static void check(laneway_status status) {
    if (status == LANEWAY_OK) return;
    fprintf(stderr, "%s\n", laneway_last_error());
    exit(1);
}

// As an event loop would wait. laneway_poll() can also block by itself.
static laneway_completion next_completion(laneway_member me) {
    struct pollfd queue = {.events = POLLIN};
    check(laneway_poll_fd(me, &queue.fd));
    laneway_completion done;
    for (size_t count = 0; count == 0;) {
        poll(&queue, 1, -1);
        check(laneway_poll(me, &done, 1, 0, &count));
    }
    if (done.status != LANEWAY_OK) {
        fprintf(stderr, "%s\n", done.error);
        exit(1);
    }
    return done;
}

static void ps(laneway_member me) {
    char *pages = calloc(PAGES, PAGE);
    laneway_memory memory;
    check(laneway_register(me, pages, PAGES * PAGE, 0, &memory));
    laneway_export exported;
    const void *handle;
    size_t handle_len;
    laneway_export_options rights = {.flags = LANEWAY_EXPORT_WRITABLE};
    check(laneway_export_memory(memory, &rights, &handle, &handle_len, &exported));

    check(laneway_serve(me, 0, NULL));
    laneway_op_options patiently = {.timeout_ms = LANEWAY_FOREVER};
    check(laneway_recv(me, 0, WRITTEN, UINT64_MAX, &patiently, NULL));
    laneway_completion done;
    while ((done = next_completion(me)).kind == LANEWAY_REQUEST) check(laneway_reply(done.op, handle, handle_len));
    printf("%s-%u says \"%.*s\"\n", done.peer.role, done.peer.rank, (int)done.body_len, (const char *)done.body);
    check(laneway_op_free(done.op));

    // The memory may be freed once the revoke has ended.
    check(laneway_revoke(exported, NULL, NULL));
    check(laneway_op_free(next_completion(me).op));
    printf("pages 2 and 5 hold %c and %c\n", pages[2 * PAGE], pages[6 * PAGE - 1]);
    check(laneway_memory_free(memory));
    free(pages);
}

static void trainer(laneway_member me) {
    check(laneway_find_peer(me, "ps", 0, NULL, NULL));
    laneway_completion found = next_completion(me);
    check(laneway_call(me, found.peer.id, GET_HANDLE, NULL, 0, NULL, NULL));
    laneway_completion reply = next_completion(me);

    void *address;
    laneway_memory memory;
    check(laneway_alloc(me, 2 * PAGE, &address, &memory));
    char *pages = address;
    memset(pages, 'a', PAGE);
    memset(pages + PAGE, 'b', PAGE);
    laneway_range first = {.remote = 2 * PAGE, .local = 0, .len = PAGE};
    check(laneway_write(memory, reply.body, reply.body_len, &first, 1, NULL, NULL, NULL));
    check(laneway_op_free(next_completion(me).op));

    memset(pages, 0, PAGE);
    check(laneway_read(memory, reply.body, reply.body_len, &first, 1, NULL, NULL));
    check(laneway_op_free(next_completion(me).op));
    printf("page 2 reads back as %c\n", pages[PAGE - 1]);

    laneway_range second = {.remote = 5 * PAGE, .local = PAGE, .len = PAGE};
    laneway_notify notify = {.tag = WRITTEN, .body = "done", .body_len = 4};
    check(laneway_write(memory, reply.body, reply.body_len, &second, 1, &notify, NULL, NULL));
    check(laneway_op_free(next_completion(me).op));
    // laneway_leave() frees the handles that are left.
}

int main(void) {
    laneway_member me;
    check(laneway_join("embeddings", NULL, &me));
    laneway_peer self;
    check(laneway_self(me, &self));
    if (strcmp(self.role, "ps") == 0) ps(me);
    else trainer(me);
    check(laneway_leave(me));
    return 0;
}
