/* A libfabric whose one provider is as strict as efa, efa-direct or cxi, by their manuals. It moves bytes with the real
 * library's tcp provider, whose objects' tables it replaces. Where hardware would refuse a call or corrupt data, it
 * aborts. It proves our logic, and not any hardware. */
#include <dlfcn.h>
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct {
    const char *fabric, *provider;
    uint64_t mode;
    int mr_mode;
    size_t inject, message, key_bytes;
} Profile;

#define EFA_MR (FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR)
static const Profile PROFILES[] = {
    {"efa", "efa", 0, EFA_MR, 128, SIZE_MAX, 8},
    {"efa-direct", "efa", FI_CONTEXT2, EFA_MR | FI_MR_LOCAL, 32, 8192, 8},
    {"cxi", "cxi", 0, FI_MR_ENDPOINT | FI_MR_ALLOCATED, 96, SIZE_MAX, 4},
};
static const Profile *const profile = &PROFILES[PROFILE];

enum { SENDS = 16, RECEIVES = 32, READ_BYTES = 100000, OPT_MAX_MSG_SIZE = 12, OFFERS = 4096, CLAIMED = 0xa5 };
/* A key of ours holds the low bits of its region's address, since the real provider counts from zero. */
#define BASE_MASK ((1ull << 40) - 1)

#define REQUIRE(rule) ((rule) ? (void)0 : (fprintf(stderr, "%s breached: %s\n", profile->fabric, #rule), abort()))

/* One for a fabric and all that is opened from it. Each real object's context points to it. */
typedef struct {
    struct fi_info *real;
    size_t queue_size, sends, receives, bound_regions;
    unsigned calls;
    struct fi_ops_fabric fabric;
    struct fi_ops_domain domain;
    struct fi_ops_mr mr;
    struct fi_ops_cq cq;
    struct fi_ops_ep ep;
    struct fi_ops_msg msg;
    struct fi_ops_rma rma;
    struct fi_ops ep_fid;
    const struct fi_ops_fabric *real_fabric;
    const struct fi_ops_domain *real_domain;
    const struct fi_ops_mr *real_mr;
    const struct fi_ops_cq *real_cq;
    const struct fi_ops_msg *real_msg;
    const struct fi_ops_rma *real_rma;
    const struct fi_ops *real_ep_fid;
} Device;

typedef struct {
    struct fid_mr public, *real;
    Device *device;
    char *start, *behind;
    size_t len;
    uint64_t access;
    bool is_bound, is_enabled;
} Region;

typedef struct {
    struct fi_context2 room;
    void *context;
    size_t *count;
} Operation;

static struct fi_info *offers[OFFERS];
static atomic_uint offers_made;

static void *real(const char *name) {
    void *library = dlopen("libfabric.so.1", RTLD_NOW);
    REQUIRE(library);
    return dlsym(library, name);
}
#define REAL(name) ((__typeof__(&name))real(#name))
#define DEVICE(object) ((Device *)(object)->fid.context)

uint32_t fi_version(void) { return REAL(fi_version)(); }
struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL(fi_dupinfo)(info); }
void fi_freeinfo(struct fi_info *info) { REAL(fi_freeinfo)(info); }
const char *fi_strerror(int error) { return REAL(fi_strerror)(error); }

static void rename_to(char **name, const char *new) { free(*name), *name = strdup(new); }

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
               struct fi_info **list) {
    int mr_mode = profile->mr_mode | (hints->caps & FI_HMEM ? FI_MR_HMEM : 0);
    const char *name = hints->fabric_attr->prov_name;
    if ((name && strcmp(name, profile->provider)) || profile->mode & ~hints->mode || mr_mode & ~hints->domain_attr->mr_mode ||
        hints->caps & (FI_TAGGED | FI_ATOMIC) || hints->tx_attr->msg_order || hints->domain_attr->data_progress == FI_PROGRESS_AUTO)
        return -FI_ENODATA;
    struct fi_info *ours = fi_dupinfo(NULL);
    ours->caps = FI_MSG | FI_RMA, ours->ep_attr->type = FI_EP_RDM;
    /* What is now the tcp provider had this name before it took the place of one that had faults. */
    ours->fabric_attr->prov_name = strdup(fi_version() < FI_VERSION(1, 18) ? "net" : "tcp");
    int status = REAL(fi_getinfo)(version, node, service, flags, ours, list);
    fi_freeinfo(ours);
    for (struct fi_info *info = status ? NULL : *list; info; info = info->next) {
        unsigned place = offers_made++;
        REQUIRE(place < OFFERS);
        offers[place] = fi_dupinfo(info);
        info->fabric_attr->prov_version = place;
        rename_to(&info->fabric_attr->name, profile->fabric), rename_to(&info->fabric_attr->prov_name, profile->provider);
        info->caps = hints->caps, info->mode = profile->mode;
        info->domain_attr->mr_mode = mr_mode, info->domain_attr->mr_key_size = profile->key_bytes;
        info->tx_attr->size = SENDS, info->rx_attr->size = RECEIVES, info->tx_attr->inject_size = profile->inject;
        info->ep_attr->max_msg_size = READ_BYTES;
    }
    return status;
}

static int close_region(struct fid *fid) {
    Region *region = (Region *)fid;
    region->device->bound_regions -= region->is_bound;
    int status = fi_close(&region->real->fid);
    return free(region), status;
}

static int bind_region(struct fid *fid, struct fid *to, uint64_t flags) {
    Region *region = (Region *)fid;
    REQUIRE(profile->mr_mode & FI_MR_ENDPOINT && to->fclass == FI_CLASS_EP && !flags && !region->is_bound);
    return region->is_bound = true, region->device->bound_regions++, 0;
}

static int enable_region(struct fid *fid, int command, void *argument) {
    Region *region = (Region *)fid;
    REQUIRE(command == FI_ENABLE && !argument && region->is_bound);
    return region->is_enabled = true, region->public.key = region->real->key, 0;
}

/* Where the CUDA driver's double keeps the bytes of a range. The mapping stays. */
static char *behind_gpu(uintptr_t start, size_t len) {
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), *context;
    REQUIRE(cuda);
    int (*retain)(void **, int) = dlsym(cuda, "cuDevicePrimaryCtxRetain"), (*push)(void *) = dlsym(cuda, "cuCtxPushCurrent_v2");
    int (*pop)(void **) = dlsym(cuda, "cuCtxPopCurrent_v2");
    int (*ask)(unsigned, int *, void **, uintptr_t) = dlsym(cuda, "cuPointerGetAttributes");
    int (*handle)(int *, uintptr_t, size_t, int, uint64_t) = dlsym(cuda, "cuMemGetHandleForAddressRange");
    uintptr_t base;
    size_t whole, page = getpagesize();
    int file, start_and_size[] = {11, 12};
    REQUIRE(!retain(&context, 0) && !push(context) && !ask(2, start_and_size, (void *[]){&base, &whole}, start));
    REQUIRE(start + len <= base + whole);
    whole = (whole + page - 1) / page * page;
    REQUIRE(!handle(&file, base, whole, 1, 0) && !pop(&context));
    char *mapping = mmap(NULL, whole, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    return close(file), mapping + (start - base);
}

static int open_region(struct fid *domain, const struct fi_mr_attr *wish, uint64_t flags, struct fid_mr **opened) {
    static struct fi_ops calls = {.size = sizeof calls, .close = close_region, .bind = bind_region, .control = enable_region};
    static atomic_ullong keys_made;
    REQUIRE(wish->iov_count == 1 && !flags && (wish->iface == FI_HMEM_SYSTEM || wish->iface == FI_HMEM_CUDA));
    Region *region = calloc(1, sizeof *region);
    *region = (Region){.device = domain->context, .start = wish->mr_iov->iov_base, .len = wish->mr_iov->iov_len, .access = wish->access};
    region->behind = wish->iface == FI_HMEM_CUDA ? behind_gpu((uintptr_t)region->start, region->len) : region->start;
    uint64_t key = wish->requested_key;
    if (profile->mr_mode & FI_MR_PROV_KEY) key = (++keys_made & 0x7fffff) << 40 | ((uintptr_t)region->start & BASE_MASK);
    REQUIRE(profile->key_bytes == 8 || key >> 32 == 0);
    int status = region->device->real_mr->reg(domain, region->behind, region->len, wish->access, 0, key, 0, &region->real, NULL);
    if (status) return free(region), status;
    region->is_enabled = !(profile->mr_mode & FI_MR_ENDPOINT);
    region->public = (struct fid_mr){{FI_CLASS_MR, NULL, &calls}, region, region->is_enabled ? key : FI_KEY_NOTAVAIL};
    return *opened = &region->public, 0;
}

/* Checks a buffer against its descriptor, and returns where its bytes are. */
static void *local(const void *start, size_t len, Region *region, uint64_t access) {
    REQUIRE(region || !(profile->mr_mode & FI_MR_LOCAL));
    if (!region) return (void *)start;
    size_t offset = (const char *)start - region->start;
    REQUIRE(region->is_enabled && region->access & access && offset <= region->len && len <= region->len - offset);
    return region->behind + offset;
}

/* Nothing guards a queue from overrun, and any call may be told to try again. */
static Operation *begin(Device *device, size_t *count, size_t most, void *context) {
    REQUIRE(*count < most && device->sends + device->receives < device->queue_size);
    if (++device->calls % 7 == 0) return NULL;
    Operation *operation = malloc(sizeof *operation);
    *operation = (Operation){.context = context, .count = count};
    if (profile->mode & FI_CONTEXT2) {
        REQUIRE(context && *(unsigned char *)context != CLAIMED);
        memset(context, CLAIMED, sizeof(struct fi_context2));
    }
    return ++*count, operation;
}

static void *end(Operation *operation) {
    if (!operation) return NULL;
    unsigned char *context = operation->context;
    for (size_t place = 0; profile->mode & FI_CONTEXT2 && place < sizeof(struct fi_context2); place++) {
        REQUIRE(context[place] == CLAIMED);
        context[place] = 0;
    }
    return --*operation->count, free(operation), context;
}

static ssize_t posted(Operation *operation, ssize_t status) { return status ? end(operation), status : 0; }

static ssize_t post_receive(struct fid_ep *ep, void *start, size_t len, void *region, fi_addr_t from, void *context) {
    Device *device = DEVICE(ep);
    Operation *it = begin(device, &device->receives, RECEIVES, context);
    return it ? posted(it, device->real_msg->recv(ep, local(start, len, region, FI_RECV), len, NULL, from, it)) : -FI_EAGAIN;
}

static ssize_t post_send(struct fid_ep *ep, const void *start, size_t len, void *region, fi_addr_t to, void *context) {
    Device *device = DEVICE(ep);
    REQUIRE(len <= profile->message);
    Operation *it = begin(device, &device->sends, SENDS, context);
    return it ? posted(it, device->real_msg->send(ep, local(start, len, region, FI_SEND), len, NULL, to, it)) : -FI_EAGAIN;
}

static ssize_t inject(struct fid_ep *ep, const void *start, size_t len, fi_addr_t to) {
    REQUIRE(len <= profile->inject);
    return ++DEVICE(ep)->calls % 7 ? DEVICE(ep)->real_msg->inject(ep, start, len, to) : -FI_EAGAIN;
}

static ssize_t post_read(struct fid_ep *ep, void *start, size_t len, void *region, fi_addr_t from, uint64_t address,
                         uint64_t key, void *context) {
    Device *device = DEVICE(ep);
    REQUIRE(len <= READ_BYTES && key != FI_KEY_NOTAVAIL);
    if (profile->mr_mode & FI_MR_VIRT_ADDR) address = (address - key) & BASE_MASK;
    Operation *it = begin(device, &device->sends, SENDS, context);
    return it ? posted(it, device->real_rma->read(ep, local(start, len, region, FI_READ), len, NULL, from, address, key, it)) : -FI_EAGAIN;
}

static int get_option(fid_t ep, int level, int name, void *value, size_t *len) {
    if (!ep || level != FI_OPT_ENDPOINT || name != OPT_MAX_MSG_SIZE || profile->message == SIZE_MAX) return -FI_ENOPROTOOPT;
    return *(size_t *)value = profile->message, *len = sizeof(size_t), 0;
}

static int close_endpoint(struct fid *ep) {
    Device *device = ep->context;
    REQUIRE(device->bound_regions == 0);
    return device->real_ep_fid->close(ep);
}

/* Nothing keeps its order: what has completed together comes out backwards. */
static ssize_t read_queue(struct fid_cq *cq, void *buffer, size_t room) {
    struct fi_cq_msg_entry entries[room], *out = buffer;
    ssize_t count = 0, more;
    while (count < (ssize_t)room && (more = DEVICE(cq)->real_cq->read(cq, entries + count, room - count)) > 0) count += more;
    for (ssize_t place = 0; place < count; place++) {
        out[place] = entries[count - 1 - place];
        out[place].op_context = end(out[place].op_context);
    }
    return count ? count : more;
}

static ssize_t read_failure(struct fid_cq *cq, struct fi_cq_err_entry *entry, uint64_t flags) {
    ssize_t count = DEVICE(cq)->real_cq->readerr(cq, entry, flags);
    if (count > 0) entry->op_context = end(entry->op_context);
    return count;
}

/* Has an object's table be the device's copy of it. */
#define REPLACE(table, name) (device->real_##name = (table), device->name = *(table), (table) = &device->name)

static int open_queue(struct fid_domain *domain, struct fi_cq_attr *wish, struct fid_cq **cq, void *context) {
    Device *device = DEVICE(domain);
    REQUIRE(wish->format == FI_CQ_FORMAT_MSG && !context);
    device->queue_size = wish->size;
    struct fi_cq_attr roomy = {.format = wish->format, .wait_obj = wish->wait_obj};
    int status = device->real_domain->cq_open(domain, &roomy, cq, device);
    if (!status) REPLACE((*cq)->ops, cq), device->cq.read = read_queue, device->cq.readerr = read_failure;
    return status;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context) {
    Device *device = DEVICE(domain);
    /* The real provider opens its own connections through this table too. */
    if (info->ep_attr->type != FI_EP_RDM) return device->real_domain->endpoint(domain, info, ep, context);
    REQUIRE(info->mode == profile->mode && !context);
    int status = device->real_domain->endpoint(domain, device->real, ep, device);
    if (status) return status;
    REPLACE((*ep)->msg, msg), device->msg.recv = post_receive, device->msg.send = post_send, device->msg.inject = inject;
    REPLACE((*ep)->rma, rma), device->rma.read = post_read;
    REPLACE((*ep)->fid.ops, ep_fid), device->ep_fid.close = close_endpoint;
    device->ep = (struct fi_ops_ep){.size = sizeof device->ep, .getopt = get_option}, (*ep)->ops = &device->ep;
    return 0;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context) {
    Device *device = DEVICE(fabric);
    REQUIRE((info->domain_attr->mr_mode & ~FI_MR_HMEM) == profile->mr_mode && !context);
    int status = device->real_fabric->domain(fabric, device->real, domain, device);
    if (status) return status;
    REPLACE((*domain)->ops, domain), device->domain.cq_open = open_queue, device->domain.endpoint = open_endpoint;
    REPLACE((*domain)->mr, mr), device->mr.regattr = open_region;
    return 0;
}

int fi_fabric(struct fi_fabric_attr *wish, struct fid_fabric **fabric, void *context) {
    Device *device = calloc(1, sizeof *device);
    REQUIRE(!context);
    device->real = offers[wish->prov_version];
    int status = REAL(fi_fabric)(device->real->fabric_attr, fabric, device);
    if (!status) REPLACE((*fabric)->ops, fabric), device->fabric.domain = open_domain;
    return status;
}
