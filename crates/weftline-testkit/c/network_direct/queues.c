/* Completion queues, receive queues and queue pairs. A send or a write completes as it leaves, as on iWARP. */
#include "double.h"

static void push(Queue *queue, Work *work) {
    work->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = work;
    queue->last = work;
}

static Work *pop(Queue *queue) {
    Work *work = queue->first;
    if (work) queue->first = work->next;
    return work;
}

static void complete(Completions *completions, Work *work, HRESULT status) {
    REQUIRE(++completions->queue.used <= completions->queue.depth, "a completion queue has room for all that may end");
    work->result.status = status;
    work->result.pair_context = work->pair->context;
    push(&completions->queue, work);
    completions->has_news = !completions->notify;
    end(completions->notify, ND_SUCCESS);
}

static HRESULT notify(Completions *completions, ULONG type, OVERLAPPED *overlapped) {
    ENTER_PRESENT(completions, COMPLETIONS);
    REQUIRE(type == 1, "the double has only ND_CQ_NOTIFY_ANY");
    if (!completions->has_news) return begin(completions, overlapped, &completions->notify);
    completions->has_news = false;
    return succeed(completions, overlapped, NULL);
}

static ULONG take_results(Completions *completions, Result *results, ULONG room) {
    ULONG count = 0;
    /* A spinning client must leave the lock and the cores to the threads that stand for the adapter. */
    if (!*(Work *volatile *)&completions->queue.first) return SwitchToThread(), 0;
    ENTER(completions, COMPLETIONS);
    for (Work *work; count < room && (work = pop(&completions->queue)); free(work)) {
        results[count++] = work->result;
        completions->queue.used--;
        *work->used -= work->entries;
    }
    return count;
}

HRESULT create_completions(Object *adapter, const GUID *id, HANDLE file, ULONG depth, USHORT group, KAFFINITY cores,
                           void **made) {
    static void *const table[] = {OVERLAPPED_METHODS, unused_method, unused_method, notify, take_results};
    ENTER_PRESENT(adapter, ADAPTER);
    check_creation(adapter, id, 0x20cc445e, &file);
    REQUIRE(depth > 0 && depth < adapter->card->limits.completion_depth, "a completion queue is below the limit");
    REQUIRE(group == 0 && cores == 0, "the double has no affinity");
    Completions *completions = *made = create(sizeof *completions, COMPLETIONS, table, adapter, NULL);
    completions->queue.depth = depth;
    return ND_SUCCESS;
}

/* Where the adapter finds the bytes of a request now. */
static char *bytes_of(Object *object, Work *work) {
    static const ULONG rights[] = {[TYPE_RECEIVE] = LOCAL_WRITE, [TYPE_READ] = LOCAL_WRITE | READ_SINK, [TYPE_WRITE] = 0};
    if (work->flags & INLINE) return work->copy;
    Part part = work->part;
    char *bytes = reach(object->adapter, part.token, false, (UINT64)part.start, part.len, rights[work->result.type]);
    REQUIRE(bytes, "a request's memory is registered, with the rights that it needs, until it completes");
    return bytes;
}

static Work *add(Object *owner, Queue *queue, int type, void *context, const Part *parts, ULONG count, ULONG flags) {
    REQUIRE(count == 1, "the double takes requests of one part");
    REQUIRE(parts->len <= owner->card->limits.transfer_bytes, "a request is within MaxTransferLength");
    REQUIRE(++queue->used <= queue->depth, "a queue has room, and gets it back only as completions are taken");
    ULONG copied = flags & INLINE ? parts->len : 0;
    Work *work = calloc(1, sizeof *work + copied);
    /* Only a receive's length is defined. */
    work->result = (Result){.len = 0xdeadbeef, .context = context, .type = type};
    work->part = *parts, work->flags = flags, work->used = &queue->used, work->entries = 1;
    memcpy(work->copy, parts->start, copied);
    bytes_of(owner, work);
    push(queue, work);
    return work;
}

static HRESULT receive_shared(SharedQueue *shared, void *context, const Part *parts, ULONG count) {
    ENTER(shared, SHARED_QUEUE);
    add(&shared->object, &shared->queue, TYPE_RECEIVE, context, parts, count, 0);
    return ND_SUCCESS;
}

HRESULT create_shared_queue(Object *adapter, const GUID *id, HANDLE file, ULONG depth, ULONG parts, ULONG threshold,
                            USHORT group, KAFFINITY cores, void **made) {
    static void *const table[] = {OVERLAPPED_METHODS, unused_method, unused_method, unused_method, receive_shared};
    ENTER_PRESENT(adapter, ADAPTER);
    check_creation(adapter, id, 0xaabd67dc, &file);
    Limits *limits = &adapter->card->limits;
    REQUIRE(depth > 0 && depth <= limits->shared_depth && parts - 1 < limits->receive_parts, "a shared queue is within the limits");
    REQUIRE(threshold == 0 && group == 0 && cores == 0, "the double's shared queue gives no notice");
    SharedQueue *shared = *made = create(sizeof *shared, SHARED_QUEUE, table, adapter, NULL);
    shared->queue.depth = depth;
    return ND_SUCCESS;
}

/* Completes the oldest request. A silent one keeps its entry until a later completion is taken. */
static void retire(Pair *pair, HRESULT status) {
    Work *work = pop(&pair->requests);
    if (status == ND_SUCCESS && (work->flags & SILENT)) {
        pair->silent_entries++;
        free(work);
        return;
    }
    work->entries += pair->silent_entries;
    pair->silent_entries = 0;
    complete(pair->initiated, work, status);
}

static void retire_done(Pair *pair) {
    while (pair->requests.first && pair->requests.first->is_done) retire(pair, ND_SUCCESS);
}

void fail_pair(Pair *pair, HRESULT status) {
    for (; pair->requests.first; status = ND_CANCELED) retire(pair, status);
    for (Work *work; (work = pop(&pair->receives));) complete(pair->received, work, ND_CANCELED);
    pair->state = FAILED;
    if (pair->wire) close_wire(pair->wire);
}

static HRESULT post(Pair *pair, int type, void *context, const Part *parts, ULONG count, UINT64 address, UINT32 token,
                    ULONG flags) {
    ENTER(pair, PAIR);
    ULONG known = SILENT | READ_FENCE | (type == TYPE_READ ? 0 : INLINE) | (type == TYPE_SEND ? SOLICIT : 0);
    REQUIRE(!(flags & ~known), "a request's flags are those of its type");
    REQUIRE(!(flags & INLINE) || parts->len <= pair->inline_bytes, "inline bytes are within the pair's limit");
    REQUIRE(pair->state >= CONNECTED, "a pair is connected before it initiates anything");
    REQUIRE(pair->state == FAILED || !pair->must_listen, "the side that accepted sends only once it has received");
    Work *work = add(&pair->object, &pair->requests, type, context, parts, count, flags);
    work->pair = pair, work->address = address, work->token = token;
    if (pair->state == FAILED) fail_pair(pair, ND_CANCELED);
    else WakeAllConditionVariable(&pair->wire->changed);
    return ND_SUCCESS;
}

static HRESULT post_send(Pair *pair, void *context, const Part *parts, ULONG count, ULONG flags) {
    return post(pair, TYPE_SEND, context, parts, count, 0, 0, flags);
}

static HRESULT post_read(Pair *pair, void *context, const Part *parts, ULONG count, UINT64 at, UINT32 token, ULONG flags) {
    return post(pair, TYPE_READ, context, parts, count, at, token, flags);
}

static HRESULT post_write(Pair *pair, void *context, const Part *parts, ULONG count, UINT64 at, UINT32 token, ULONG flags) {
    return post(pair, TYPE_WRITE, context, parts, count, at, token, flags);
}

static HRESULT post_receive(Pair *pair, void *context, const Part *parts, ULONG count) {
    ENTER(pair, PAIR);
    REQUIRE(!pair->shared, "a pair with a shared queue has no receives of its own");
    add(&pair->object, &pair->receives, TYPE_RECEIVE, context, parts, count, 0)->pair = pair;
    if (pair->state == FAILED) fail_pair(pair, ND_CANCELED);
    return ND_SUCCESS;
}

static HRESULT flush(Pair *pair) {
    ENTER(pair, PAIR);
    fail_pair(pair, ND_CANCELED);
    return ND_SUCCESS;
}

Message *next_request(Pair *pair) {
    Work *work = pair->requests.first;
    if (work && pair->wire->has_ended) return fail_pair(pair, ND_IO_TIMEOUT), NULL;
    while (work && work->is_sent) work = work->next;
    if (!work) return NULL;
    bool is_read = work->result.type == TYPE_READ;
    REQUIRE(!is_read || pair->read_limit > 0, "a pair that reads has asked for reads");
    if (((work->flags & READ_FENCE) && pair->reads > 0) || (is_read && pair->reads >= pair->read_limit)) return NULL;
    UINT32 kind = is_read ? READ : work->result.type == TYPE_SEND ? SEND : WRITE;
    Message *message = new_message(kind, bytes_of(&pair->object, work), is_read ? 0 : work->part.len);
    message->head.address = work->address, message->head.token = work->token, message->head.wanted = work->part.len;
    direct_bytes += kind == SEND ? 0 : work->part.len;
    pair->reads += is_read;
    work->is_sent = true, work->is_done = !is_read;
    retire_done(pair);
    return message;
}

void take_traffic(Pair *pair, Message *message) {
    ULONG len = message->head.len, kind = message->head.kind;
    if (kind == SEND) {
        Work *work = pop(pair->shared ? &pair->shared->queue : &pair->receives);
        REQUIRE(work && len <= work->part.len, "a receive with room is posted before the peer sends");
        memcpy(bytes_of(&pair->object, work), message->bytes, len);
        work->pair = pair, work->result.len = len, pair->must_listen = false;
        complete(pair->received, work, ND_SUCCESS);
    } else if (kind == READ_DATA) {
        memcpy(bytes_of(&pair->object, pair->requests.first), message->bytes, len);
        pair->requests.first->is_done = true, pair->reads--;
        retire_done(pair);
        WakeAllConditionVariable(&pair->wire->changed);
    } else if (kind == REFUSED) {
        fail_pair(pair, ND_REMOTE_ERROR);
    } else {
        REQUIRE(kind == WRITE || pair->served_limit > 0, "a pair that is read has offered reads");
        ULONG rights = kind == READ ? REMOTE_READ : REMOTE_WRITE, wanted = message->head.wanted;
        char *bytes = reach(pair->object.adapter, message->head.token, true, message->head.address, wanted, rights);
        if (!bytes) put_on(pair->wire, new_message(REFUSED, "", 0)), fail_pair(pair, ND_CANCELED);
        else if (kind == READ) put_on(pair->wire, new_message(READ_DATA, bytes, wanted));
        else memcpy(bytes, message->bytes, len);
    }
}

static void destroy_pair(void *pointer) {
    Pair *pair = pointer;
    fail_pair(pair, ND_CANCELED);
    unhold(pair->shared), unhold(pair->received), unhold(pair->initiated);
}

HRESULT create_pair(Object *adapter, const GUID *id, void *received, void *initiated, void *context, ULONG receives,
                    ULONG requests, ULONG receive_parts, ULONG request_parts, ULONG inline_bytes, void **made) {
    static void *const table[] = {
        UNKNOWN_METHODS, flush, post_send, post_receive, unused_method, unused_method, post_read, post_write,
    };
    ENTER_PRESENT(adapter, ADAPTER);
    check_creation(adapter, id, 0xeef2f332, NULL);
    Limits *limits = &adapter->card->limits;
    REQUIRE(receives <= limits->receive_depth && requests <= limits->initiator_depth && inline_bytes <= limits->inline_bytes &&
                receive_parts - 1 < limits->receive_parts && request_parts - 1 < limits->initiator_parts,
            "a queue pair is within the limits");
    Pair *pair = *made = create(sizeof *pair, PAIR, table, adapter, destroy_pair);
    pair->received = hold(checked(received, COMPLETIONS)), pair->initiated = hold(checked(initiated, COMPLETIONS));
    pair->context = context, pair->inline_bytes = inline_bytes;
    pair->receives.depth = receives, pair->requests.depth = requests;
    return ND_SUCCESS;
}

HRESULT create_pair_on_shared(Object *adapter, const GUID *id, void *received, void *initiated, void *shared,
                              void *context, ULONG requests, ULONG parts, ULONG inline_bytes, void **made) {
    ENTER_PRESENT(adapter, ADAPTER);
    create_pair(adapter, id, received, initiated, context, 0, requests, 1, parts, inline_bytes, made);
    ((Pair *)*made)->shared = hold(checked(shared, SHARED_QUEUE));
    return ND_SUCCESS;
}
