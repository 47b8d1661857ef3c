/* A libibverbs whose one device does as little as it can: a send is copied to the next receive of another pair of this
 * process. The count leaves out every function whose name starts with `device_`. It takes no lock, since each ring has
 * one writer and one reader while there are only two endpoints. */
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#undef ibv_query_port
#undef ibv_reg_mr

enum { RING = 4096, PAIRS = 64 };
#define NEW(type, ...) ({ type *made = malloc(sizeof(type)); *made = (type){__VA_ARGS__}; made; })

typedef struct {
    volatile unsigned head, tail;
    struct ibv_wc entries[RING];
} Ring;

typedef struct {
    struct ibv_cq public;
    /* Of sends, and of receives. */
    Ring rings[2];
    volatile int is_armed;
} Completions;

typedef struct {
    struct ibv_srq public;
    volatile unsigned head, tail;
    struct { uint64_t id, start; } posted[RING];
} Receives;

static struct { struct ibv_qp public; unsigned peer; } pairs[PAIRS];
static atomic_uint pairs_made;

static inline __attribute__((always_inline)) void complete(struct ibv_cq *cq, int ring, struct ibv_wc entry) {
    Completions *queue = (Completions *)cq;
    queue->rings[ring].entries[queue->rings[ring].tail % RING] = entry;
    atomic_signal_fence(memory_order_release);
    queue->rings[ring].tail++;
    if (queue->is_armed) queue->is_armed = 0, eventfd_write(cq->channel->fd, 1);
}

static int device_poll(struct ibv_cq *cq, int room, struct ibv_wc *out) {
    int count = 0;
    for (Ring *ring = ((Completions *)cq)->rings, *end = ring + 2; ring < end; ring++)
        for (; count < room && ring->head != ring->tail; ring->head++) out[count++] = ring->entries[ring->head % RING];
    return count;
}

static int device_arm(struct ibv_cq *cq, int) { return ((Completions *)cq)->is_armed = 1, 0; }

static int device_receive(struct ibv_srq *srq, struct ibv_recv_wr *request, struct ibv_recv_wr **) {
    for (Receives *queue = (Receives *)srq; request; request = request->next, queue->tail++)
        queue->posted[queue->tail % RING].id = request->wr_id, queue->posted[queue->tail % RING].start = request->sg_list->addr;
    return 0;
}

/* The only reads are those that prove a path, whose bytes nobody looks at. */
static int device_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **) {
    for (struct ibv_qp *to = &pairs[pairs[qp->qp_num].peer].public; request; request = request->next) {
        if (request->opcode == IBV_WR_SEND) {
            Receives *queue = (Receives *)to->srq;
            unsigned place = queue->head++ % RING, len = request->sg_list->length;
            for (unsigned at = 0; at < len; at++) ((volatile char *)queue->posted[place].start)[at] = ((char *)request->sg_list->addr)[at];
            complete(to->recv_cq, 1, (struct ibv_wc){.wr_id = queue->posted[place].id, .byte_len = len, .qp_num = to->qp_num});
        }
        if (request->send_flags & IBV_SEND_SIGNALED) complete(qp->send_cq, 0, (struct ibv_wc){.wr_id = request->wr_id});
    }
    return 0;
}

struct ibv_device **ibv_get_device_list(int *count) {
    static struct ibv_device device = {.name = "idle0", .dev_path = "/"}, *list = &device;
    return *count = 1, &list;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct ibv_context_ops calls = {.poll_cq = device_poll, .req_notify_cq = device_arm, .post_srq_recv = device_receive, .post_send = device_send};
    return NEW(struct ibv_context, .device = device, .ops = calls, .async_fd = eventfd(0, 0));
}

int ibv_query_device(struct ibv_context *, struct ibv_device_attr *limits) {
    *limits = (struct ibv_device_attr){.max_qp_wr = RING, .max_cqe = RING, .max_mr = RING, .max_qp_rd_atom = 16,
        .max_qp_init_rd_atom = 16, .max_srq = 1, .max_srq_wr = RING, .phys_port_cnt = 1};
    return 0;
}

int ibv_query_port(struct ibv_context *, uint8_t, struct _compat_ibv_port_attr *port) {
    *(struct ibv_port_attr *)port = (struct ibv_port_attr){.state = IBV_PORT_ACTIVE, .active_mtu = IBV_MTU_4096, .gid_tbl_len = 1,
        .max_msg_sz = 1 << 30, .pkey_tbl_len = 1, .link_layer = IBV_LINK_LAYER_INFINIBAND};
    return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *, struct ibv_gid_entry *table, size_t, uint32_t, size_t) {
    return *table = (struct ibv_gid_entry){.port_num = 1}, 1;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *, struct ibv_qp_init_attr *wish) {
    unsigned number = ++pairs_made;
    if (number >= PAIRS) abort();
    pairs[number].public = (struct ibv_qp){.qp_num = number, .send_cq = wish->send_cq, .recv_cq = wish->recv_cq, .srq = wish->srq};
    return &pairs[number].public;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *change, int mask) {
    if (mask & IBV_QP_DEST_QPN) pairs[qp->qp_num].peer = change->dest_qp_num;
    return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *, int, void *, struct ibv_comp_channel *channel, int) {
    return &NEW(Completions, .public.channel = channel)->public;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **, void **) { return eventfd_read(channel->fd, &(eventfd_t){0}); }
int ibv_query_pkey(struct ibv_context *, uint8_t, int, __be16 *key) { return *key = 0xffff, 0; }
int ibv_get_async_event(struct ibv_context *, struct ibv_async_event *) { return errno = EAGAIN, -1; }
enum ibv_fork_status ibv_is_fork_initialized(void) { return IBV_FORK_UNNEEDED; }
struct ibv_pd *ibv_alloc_pd(struct ibv_context *) { return NEW(struct ibv_pd); }
struct ibv_mr *ibv_reg_mr(struct ibv_pd *, void *, size_t, int) { return NEW(struct ibv_mr); }
struct ibv_srq *ibv_create_srq(struct ibv_pd *, struct ibv_srq_init_attr *) { return &NEW(Receives)->public; }
struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *) { return NEW(struct ibv_comp_channel, .fd = eventfd(0, 0)); }

/* The others do nothing at all. */
int device_nothing(void) { return 0; }
#define NOTHING(name) __asm__(".globl " #name "\n.type " #name ", @function\n.set " #name ", device_nothing");
NOTHING(ibv_free_device_list) NOTHING(ibv_close_device) NOTHING(ibv_ack_async_event) NOTHING(ibv_wc_status_str)
NOTHING(ibv_dealloc_pd) NOTHING(ibv_reg_dmabuf_mr) NOTHING(ibv_dereg_mr) NOTHING(ibv_destroy_comp_channel)
NOTHING(ibv_destroy_cq) NOTHING(ibv_ack_cq_events) NOTHING(ibv_destroy_srq) NOTHING(ibv_destroy_qp)
