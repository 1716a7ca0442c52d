// A device that completes every request at once, to preload in place of libibverbs. It carries sends and writes with
// immediate data between the queue pairs of one thread. Its clock makes no system call, as the vDSO's does not.
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <time.h>

#undef ibv_query_port

enum { DEPTH = 4096 };

struct cq { struct ibv_cq cq; struct ibv_wc entries[DEPTH]; unsigned head, tail; };
struct qp { struct ibv_qp qp; struct { uint64_t id, address; } receives[DEPTH]; unsigned head, tail, peer; };

static struct ibv_device device, *devices[] = {&device, NULL};
static struct qp *qps[64];
static unsigned qp_count;

int clock_gettime(clockid_t clock, struct timespec *time) {
    static uint64_t nanoseconds = 1000000000;
    nanoseconds += 250;
    *time = (struct timespec){nanoseconds / 1000000000, nanoseconds % 1000000000};
    return 0;
}

static void complete(struct ibv_cq *queue, struct ibv_wc entry) {
    struct cq *cq = (struct cq *)queue;
    cq->entries[cq->tail++ % DEPTH] = entry;
}

static int poll_cq(struct ibv_cq *queue, int most, struct ibv_wc *entries) {
    struct cq *cq = (struct cq *)queue;
    int count = 0;
    while (count < most && cq->head != cq->tail) entries[count++] = cq->entries[cq->head++ % DEPTH];
    return count;
}

// The benchmark counts the calls of this.
void stand_in_work_request(struct qp *from, struct ibv_send_wr *request) {
    struct qp *to = qps[from->peer];
    if (to->head == to->tail) abort();
    typeof(to->receives[0]) receive = to->receives[to->head++ % DEPTH];
    int writes = request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    uint32_t length = request->num_sge ? request->sg_list->length : 0;
    memcpy((void *)(writes ? request->wr.rdma.remote_addr : receive.address), (void *)request->sg_list->addr, length);
    complete(to->qp.recv_cq, (struct ibv_wc){.wr_id = receive.id, .byte_len = length, .imm_data = request->imm_data,
                                             .opcode = writes ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV});
    if (request->send_flags & IBV_SEND_SIGNALED) complete(from->qp.send_cq, (struct ibv_wc){.wr_id = request->wr_id});
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused) {
    for (; request; request = request->next) stand_in_work_request((struct qp *)qp, request);
    return 0;
}

static int post_recv(struct ibv_qp *pair, struct ibv_recv_wr *request, struct ibv_recv_wr **refused) {
    struct qp *qp = (struct qp *)pair;
    for (; request; request = request->next)
        qp->receives[qp->tail++ % DEPTH] = (typeof(qp->receives[0])){request->wr_id, request->sg_list->addr};
    return 0;
}

static int notify(struct ibv_cq *cq, int solicited) { return 0; }

#define NEW(type, ...) memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type))

struct ibv_device **ibv_get_device_list(int *count) { return *count = 1, devices; }
void ibv_free_device_list(struct ibv_device **list) {}
const char *ibv_get_device_name(struct ibv_device *device) { return "stand-in"; }

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    return NEW(struct ibv_context, .device = device, .async_fd = eventfd(0, 0),
               .ops = {.poll_cq = poll_cq, .req_notify_cq = notify, .post_send = post_send, .post_recv = post_recv});
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits) {
    *limits = (struct ibv_device_attr){.max_qp_wr = DEPTH, .max_cqe = DEPTH, .max_mr_size = 1 << 30,
                                       .max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16};
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *attributes) {
    struct ibv_port_attr *port = (struct ibv_port_attr *)attributes;
    port->state = IBV_PORT_ACTIVE, port->link_layer = IBV_LINK_LAYER_ETHERNET;
    port->active_mtu = IBV_MTU_4096, port->max_msg_sz = 1 << 30;
    return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
    return *gid = (union ibv_gid){.raw = {[10] = 0xff, 0xff, 127, 0, 0, 1}}, 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) { return NEW(struct ibv_pd, .context = context); }

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access) {
    return NEW(struct ibv_mr, .context = pd->context);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    return NEW(struct ibv_comp_channel, .fd = eventfd(0, 0));
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *label, struct ibv_comp_channel *channel, int vector) {
    return NEW(struct cq, .cq = {.context = context, .cq_context = label, .cqe = size});
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted) {
    unsigned number = 2 + qp_count++;
    qps[number] = NEW(struct qp, .qp = {.context = pd->context, .qp_num = number, .send_cq = wanted->send_cq, .recv_cq = wanted->recv_cq});
    return &qps[number]->qp;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *values, int mask) {
    if (mask & IBV_QP_DEST_QPN) ((struct qp *)qp)->peer = values->dest_qp_num;
    return 0;
}
