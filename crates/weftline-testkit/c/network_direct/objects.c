/* What all objects have: references, and overlapped requests. */
#include "double.h"

#include <stdio.h>

CRITICAL_SECTION lock;
long long live_objects, direct_bytes;
static Pending *pendings;

void broken(const char *rule) {
    fprintf(stderr, "NetworkDirect: the client has broken a rule: %s\n", rule);
    fflush(stderr);
    TerminateProcess(GetCurrentProcess(), 70);
    abort();
}

void unused_method(void) { broken("the double lacks this method"); }

void *checked(void *pointer, Kind kind) {
    Object *object = pointer;
    REQUIRE(object && (kind == ANY || object->kind == kind), "an object has the type that a method takes");
    REQUIRE(object->references > 0, "no object is used after its last release");
    return object;
}

int enter(void *object, Kind kind) {
    EnterCriticalSection(&lock);
    checked(object, kind);
    return 0;
}

void leave(int *entered) {
    (void)entered;
    LeaveCriticalSection(&lock);
}

bool is_removed(void *pointer) {
    Object *adapter = ((Object *)pointer)->adapter;
    return adapter->removals != adapter->card->removals;
}

void *create(size_t size, Kind kind, void *const *table, Object *adapter, void (*destroy)(void *)) {
    Object *object = calloc(1, size);
    *object = (Object){table, kind, 1, .destroy = destroy};
    if (adapter) {
        object->adapter = hold(adapter);
        object->card = adapter->card;
    }
    live_objects++;
    return object;
}

void check_creation(Object *adapter, const GUID *id, unsigned long first_digits, const HANDLE *file) {
    REQUIRE(id->Data1 == first_digits, "the interface is the one that the method makes");
    REQUIRE(!file || (*file && *file == adapter->file), "the file is from the adapter's CreateOverlappedFile");
}

void *hold(void *object) {
    ((Object *)object)->references++;
    return object;
}

void unhold(void *pointer) {
    Object *object = pointer;
    if (!object || --object->references > 0) return;
    for (Pending *pending = pendings; pending; pending = pending->next)
        REQUIRE(pending->on != object, "GetOverlappedResult is called for each request that was pending");
    if (object->destroy) object->destroy(object);
    if (object->adapter != object) unhold(object->adapter);
    live_objects--;
}

ULONG add_reference(Object *object) {
    ENTER(object, ANY);
    return ++object->references;
}

ULONG release(Object *object) {
    ENTER(object, ANY);
    unhold(object);
    return object->references;
}

static Pending **find(OVERLAPPED *overlapped) {
    Pending **place = &pendings;
    while (*place && (*place)->overlapped != overlapped) place = &(*place)->next;
    return place;
}

static void check_start(Object *object, OVERLAPPED *overlapped) {
    DWORD flags;
    REQUIRE(overlapped && !*find(overlapped), "each request has an OVERLAPPED of its own");
    REQUIRE(overlapped->hEvent, "the double tells of an end only by an event");
    REQUIRE(GetHandleInformation(object->adapter->file, &flags), "the overlapped file is open while it is used");
}

HRESULT begin(void *object, OVERLAPPED *overlapped, Pending **slot) {
    check_start(object, overlapped);
    REQUIRE(!*slot, "the double has room for one such request at a time");
    Pending *pending = malloc(sizeof *pending);
    *pending = (Pending){pendings, overlapped, object, ND_PENDING, .slot = slot};
    pendings = *slot = pending;
    /* As the kernel does. */
    ResetEvent(overlapped->hEvent);
    return overlapped->Internal = ND_PENDING;
}

void end(Pending *pending, HRESULT status) {
    if (!pending) return;
    *pending->slot = NULL;
    pending->overlapped->Internal = (ULONG)(pending->status = status);
    REQUIRE(SetEvent(pending->overlapped->hEvent), "an event outlives its request");
}

/* By turns at once, with no event, and later. */
HRESULT succeed(void *object, OVERLAPPED *overlapped, void (*finish)(void *)) {
    static unsigned turn;
    Pending *pending = NULL;
    check_start(object, overlapped);
    if (++turn % 3 == 0) {
        if (finish) finish(object);
        return ND_SUCCESS;
    }
    begin(object, overlapped, &pending);
    pending->finish = finish;
    end(pending, ND_SUCCESS);
    return ND_PENDING;
}

void end_all_on(Card *card, HRESULT status) {
    for (Pending *pending = pendings; pending; pending = pending->next)
        if (pending->on->card == card && pending->status == ND_PENDING) end(pending, status);
}

HRESULT cancel_requests(Object *object) {
    ENTER(object, ANY);
    for (Pending *pending = pendings; pending; pending = pending->next)
        if (pending->on == object && pending->status == ND_PENDING) end(pending, ND_CANCELED);
    return ND_SUCCESS;
}

HRESULT request_result(Object *object, OVERLAPPED *overlapped, BOOL waits) {
    if (waits && overlapped->Internal == ND_PENDING) WaitForSingleObject(overlapped->hEvent, INFINITE);
    ENTER(object, ANY);
    Pending **place = find(overlapped), *pending = *place;
    REQUIRE(pending && pending->on == object, "a result is asked for only of a request that this object left pending");
    HRESULT status = pending->status;
    if (status == ND_PENDING) return status;
    if (status == ND_SUCCESS && pending->finish) pending->finish(object);
    *place = pending->next;
    free(pending);
    return status;
}
