// The posted loop of `instructions/c_loops.c` on UCX, between two workers of one thread, for callgrind to count.
#include <stdlib.h>
#include <ucp/api/ucp.h>
#include <valgrind/callgrind.h>

enum { MESSAGES = 1024 };
#define OK(call) ((call) ? abort() : (void)0)

static ucp_worker_h workers[2];

// Both need progress only until they are connected.
static void finish(void *request, int end, int is_warm) {
    OK(UCS_PTR_IS_ERR(request));
    if (!request) return;
    while (ucp_request_check_status(request) == UCS_INPROGRESS) {
        ucp_worker_progress(workers[end]);
        if (!is_warm) ucp_worker_progress(workers[!end]);
    }
    ucp_request_free(request);
}

int main(void) {
    ucp_context_h context;
    ucp_ep_h peers[2];
    OK(ucp_init(&(ucp_params_t){.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG}, NULL, &context));
    for (int end = 0; end < 2; end++) OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, workers + end));
    for (int end = 0; end < 2; end++) {
        ucp_address_t *address;
        OK(ucp_worker_get_address(workers[!end], &address, &(size_t){0}));
        ucp_ep_params_t wish = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
        OK(ucp_ep_create(workers[end], &wish, peers + end));
    }
    const ucp_request_param_t plain = {0};
    for (long i = -MESSAGES, got; i < MESSAGES; i++) {
        int from = i & 1, to = !from;
        if (i == 0) CALLGRIND_START_INSTRUMENTATION;
        void *receive = ucp_tag_recv_nbx(workers[to], &got, 8, 1, -1, &plain);
        finish(ucp_tag_send_nbx(peers[from], &i, 8, 1, &plain), from, i >= 0);
        finish(receive, to, i >= 0);
        OK(got != i);
    }
    CALLGRIND_STOP_INSTRUMENTATION;
    return 0;
}
