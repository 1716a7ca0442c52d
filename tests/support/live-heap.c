// A library for LD_PRELOAD that counts the bytes that a process has allocated and not yet freed.
//
// The count is the first eight bytes of a memfd, which the process holds as descriptor COUNTER_FD.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *block, size_t size);
void *__libc_memalign(size_t alignment, size_t size);
void __libc_free(void *block);

// The loader allocates before any constructor has run.
static int64_t early;
static int64_t *live = &early;

__attribute__((constructor)) static void publish(void) {
    int fd = memfd_create("live-heap", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, sizeof *live) < 0 || dup3(fd, COUNTER_FD, O_CLOEXEC) < 0) abort();
    live = mmap(NULL, sizeof *live, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (live == MAP_FAILED) abort();
    *live = early;
    close(fd);
}

static void add(int64_t bytes) { __atomic_fetch_add(live, bytes, __ATOMIC_RELAXED); }

static void *counted(void *block) {
    add(malloc_usable_size(block));
    return block;
}

void *malloc(size_t size) { return counted(__libc_malloc(size)); }
void *calloc(size_t count, size_t size) { return counted(__libc_calloc(count, size)); }
void *memalign(size_t alignment, size_t size) { return counted(__libc_memalign(alignment, size)); }
void *aligned_alloc(size_t alignment, size_t size) { return memalign(alignment, size); }

int posix_memalign(void **block, size_t alignment, size_t size) {
    *block = memalign(alignment, size);
    return *block ? 0 : ENOMEM;
}

void *realloc(void *block, size_t size) {
    int64_t before = malloc_usable_size(block);
    void *moved = __libc_realloc(block, size);
    if (moved || size == 0) add(-before);
    return counted(moved);
}

void free(void *block) {
    add(-(int64_t)malloc_usable_size(block));
    __libc_free(block);
}
