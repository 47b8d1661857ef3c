// fi_getinfo, names, and what opening and closing refuse.
#include "common.h"

#include <dlfcn.h>

TEST(there_is_one_offer_for_each_type_and_no_layer_on_top) {
    struct fi_info *list, *info;
    OK(fi_getinfo(API, NULL, NULL, 0, NULL, &list));
    const enum fi_ep_type types[] = {FI_EP_RDM, FI_EP_MSG, FI_EP_DGRAM};
    size_t found = 0;
    for (info = list; info; info = info->next) {
        OK(strcmp(info->fabric_attr->prov_name, "weftline"));
        CHECK(found < COUNT(types) && info->ep_attr->type == types[found++]);
    }
    EQUAL(found, COUNT(types));
    fi_freeinfo(list);
}

TEST(only_the_capabilities_asked_for_are_enabled) {
    struct fi_info *hints = hints_for(FI_EP_RDM, FI_TAGGED | FI_SEND);
    hints->tx_attr->op_flags = FI_COMPLETION | FI_DELIVERY_COMPLETE;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    struct fi_info *info = first_offer(hints);
    EQUAL(info->caps, FI_TAGGED | FI_SEND | FI_LOCAL_COMM | FI_REMOTE_COMM);
    EQUAL(info->tx_attr->op_flags, FI_COMPLETION | FI_DELIVERY_COMPLETE);
    EQUAL(info->domain_attr->threading, FI_THREAD_DOMAIN);
    EQUAL(info->next, NULL);
    fi_freeinfo(info);
    info = first_offer(hints_for(FI_EP_RDM, FI_RMA));
    EQUAL(info->domain_attr->threading, FI_THREAD_SAFE);
    EQUAL(info->domain_attr->av_type, FI_AV_UNSPEC);
    fi_freeinfo(info);
}

#define REFUSED(type, wanted, change)                                                              \
    do {                                                                                           \
        struct fi_info *hints = hints_for(type, wanted), *info;                                    \
        change;                                                                                    \
        EQUAL(fi_getinfo(API, NULL, NULL, 0, hints, &info), -FI_ENODATA);                          \
        fi_freeinfo(hints);                                                                        \
    } while (0)

TEST(hints_that_cannot_be_met_find_nothing) {
    REFUSED(FI_EP_UNSPEC, FI_MSG | FI_MULTICAST, );
    REFUSED(FI_EP_UNSPEC, FI_MSG | FI_TRIGGER, );
    REFUSED(FI_EP_DGRAM, FI_MSG | FI_RMA_EVENT, );
    REFUSED(FI_EP_UNSPEC, FI_MSG | FI_HMEM, hints->domain_attr->mr_mode = FI_MR_HMEM);
    REFUSED(FI_EP_UNSPEC, FI_MSG, hints->addr_format = FI_ADDR_STR);
    REFUSED(FI_EP_UNSPEC, FI_MSG, hints->tx_attr->inject_size = 1 << 30);
    REFUSED(FI_EP_UNSPEC, FI_MSG, hints->domain_attr->cq_data_size = 9);
    REFUSED(FI_EP_UNSPEC, FI_MSG, hints->domain_attr->name = strdup("eth0"));
    REFUSED(FI_EP_UNSPEC, FI_MSG, hints->ep_attr->tx_ctx_cnt = 2);
    REFUSED(FI_EP_MSG, FI_MSG | FI_DIRECTED_RECV, );
    REFUSED(FI_EP_DGRAM, FI_TAGGED, );
    REFUSED(FI_EP_DGRAM, FI_MSG, hints->tx_attr->msg_order = FI_ORDER_SAS);
    REFUSED(FI_EP_DGRAM, FI_MSG, hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE);
    REFUSED(FI_EP_DGRAM, FI_MSG, hints->ep_attr->max_msg_size = 1 << 16);
}

TEST(a_name_is_56_bytes) {
    struct side a = {0}, b = {0};
    open_pair(&a, &b, hints_for(FI_EP_RDM, FI_MSG));
    char name[FI_NAME_MAX], stored[FI_NAME_MAX];
    size_t len = 0;
    EQUAL(fi_getname(&b.ep->fid, NULL, &len), -FI_ETOOSMALL);
    EQUAL(len, 56);
    OK(fi_getname(&b.ep->fid, name, &len));
    OK(fi_av_lookup(a.av, a.peer, stored, &len));
    OK(memcmp(name, stored, len));
    close_side(&a), close_side(&b);
}

TEST(a_table_skips_bad_names_and_reuses_freed_places) {
    struct side a = {0}, b = {0};
    struct fi_info *hints = hints_for(FI_EP_RDM, FI_MSG);
    hints->domain_attr->av_type = FI_AV_TABLE;
    open_pair(&a, &b, hints);
    char names[2][56];
    memset(names[0], 0xee, 56);
    OK(fi_getname(&a.ep->fid, names[1], &(size_t){56}));
    fi_addr_t addresses[2];
    int errors[2];
    EQUAL(fi_av_insert(a.av, names, 2, addresses, FI_SYNC_ERR, errors), 1);
    CHECK(addresses[0] == FI_ADDR_NOTAVAIL && errors[0] == FI_EINVAL && addresses[1] == 1 && errors[1] == 0);

    POST(fi_inject(a.ep, "b", 1, 0));
    OK(fi_av_remove(a.av, &a.peer, 1, 0));
    EQUAL(fi_inject(a.ep, "x", 1, 0), -FI_EINVAL);
    EQUAL(introduce(&a, &a), 0);
    POST(fi_inject(a.ep, "a", 1, 0));
    char got[2];
    OK(fi_recv(a.ep, &got[0], 1, NULL, FI_ADDR_UNSPEC, &a)), OK(fi_recv(b.ep, &got[1], 1, NULL, FI_ADDR_UNSPEC, &b));
    next_entry(&a, &a), next_entry(&b, &b);
    OK(memcmp(got, "ab", 2));
    close_side(&a), close_side(&b);
}

TEST(misuse_gets_the_error_that_the_manual_names) {
    struct side a = {0};
    open_domain(&a, first_offer(hints_for(FI_EP_RDM, FI_MSG)));
    struct fid_av *av;
    struct fid_ep *other;
    EQUAL(fi_av_open(a.domain, &(struct fi_av_attr){.name = "shared", .flags = FI_READ}, &av, NULL), -FI_ENOSYS);
    EQUAL(fi_scalable_ep(a.domain, a.info, &other, NULL), -FI_ENOSYS);
    OK(fi_endpoint(a.domain, a.info, &a.ep, NULL));
    EQUAL(fi_inject(a.ep, "x", 1, 0), -FI_EOPBADSTATE);
    EQUAL(fi_enable(a.ep), -FI_ENOAV);
    OK(fi_ep_bind(a.ep, &a.av->fid, 0));
    EQUAL(fi_enable(a.ep), -FI_ENOCQ);
    OK(fi_ep_bind(a.ep, &a.cq->fid, FI_TRANSMIT | FI_RECV));
    OK(fi_enable(a.ep));
    a.peer = introduce(&a, &a);
    size_t too_long = a.info->tx_attr->inject_size + 1;
    EQUAL(fi_inject(a.ep, calloc(too_long, 1), too_long, a.peer), -FI_EMSGSIZE);
    EQUAL(fi_sendmsg(a.ep, &(struct fi_msg){.addr = a.peer}, FI_TRIGGER), -FI_EBADFLAGS);
    EQUAL(fi_connect(a.ep, NULL, NULL, 0), -FI_ENOSYS);
    EQUAL(fi_setopt(&a.ep->fid, FI_OPT_ENDPOINT, FI_OPT_BUFFERED_MIN, &too_long, sizeof too_long), -FI_ENOPROTOOPT);
    struct fid *in_use[] = {&a.cq->fid, &a.av->fid, &a.domain->fid, &a.fabric->fid};
    for (size_t i = 0; i < COUNT(in_use); i++) EQUAL(fi_close(in_use[i]), -FI_EBUSY);
    close_side(&a);
}

#ifndef _WIN32
// libfabric skips a hook that fails to start, so the runs with one must show that it is there.
TEST(a_hook_wraps_the_fabric_only_when_asked) {
    struct fi_info *info = first_offer(hints_for(FI_EP_RDM, FI_MSG));
    struct fid_fabric *fabric;
    OK(fi_fabric(info->fabric_attr, &fabric, NULL));
    Dl_info owner;
    CHECK(dladdr(fabric->ops->domain, &owner));
    EQUAL(strstr(owner.dli_fname, "libweftline") == NULL, getenv("FI_HOOK") != NULL);
    CLOSE(fabric);
    fi_freeinfo(info);
}
#endif
