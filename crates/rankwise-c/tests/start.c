// Further jobs, by an id and by a store.
#include "check.h"

static rankwise_comm* comm;
static int rank;

static void share(char* text) {
    rankwise_call call =
        call_of(RANKWISE_BROADCAST, text, RANKWISE_TEXT_SIZE, text, RANKWISE_TEXT_SIZE);
    call.type = RANKWISE_BYTE;
    OK(rankwise_run(comm, &call));
}

static void expect_job(rankwise_comm* job, int expected_rank) {
    int number;
    OK(rankwise_rank(job, &number));
    EXPECT(number == expected_rank);
    OK(barrier(job));
    OK(rankwise_close(job));
}

static void by_id(void) {
    char id[RANKWISE_TEXT_SIZE];
    rankwise_comm* job;
    if (rank == 0) OK(rankwise_new_id(NULL, id));
    share(id);
    FAILS(rankwise_join_id("no id", rank, 3, NULL, &job), ARGUMENT, "`id` won't do");
    FAILS(rankwise_join_id(id, 3, 3, NULL, &job), START, "but the size is 3");
    // The last two change places.
    OK(rankwise_join_id(id, (3 - rank) % 3, 3, NULL, &job));
    expect_job(job, (3 - rank) % 3);
}

// A store whose one value comes by the first job.
typedef struct {
    char key[RANKWISE_TEXT_SIZE], value[RANKWISE_TEXT_SIZE];
} Entry;

static bool set(void* context, const char* key, const char* value) {
    Entry* entry = context;
    share(strcpy(entry->key, key));
    share(strcpy(entry->value, value));
    return true;
}

static bool get(void* context, const char* key, char* value) {
    const Entry* entry = context;
    if (!strcmp(key, entry->key)) strcpy(value, entry->value);
    return true;
}

static bool fail_to_get(void* context, const char* key, char* value) {
    (void)context, (void)key, (void)value;
    return false;
}

static void by_store(void) {
    Entry entry = {"", ""};
    rankwise_comm* job;
    FAILS(rankwise_join_store(&(rankwise_store){0}, rank, 3, NULL, &job), ARGUMENT, "is null");
    FAILS(rankwise_join_store(&(rankwise_store){NULL, set, fail_to_get}, 1, 3, NULL, &job), START,
          "its `get` failed");
    if (rank != 0) {
        share(entry.key);
        share(entry.value);
    }
    OK(rankwise_join_store(&(rankwise_store){&entry, set, get}, rank, 3, NULL, &job));
    expect_job(job, rank);
}

static void settings(void) {
    rankwise_comm* job;
    FAILS(rankwise_join((const char*[]){"TIMOUT=1", NULL}, &job), START, "TIMOUT");
    FAILS(rankwise_join((const char*[]){"TIMEOUT=soon", NULL}, &job), START, "won't do");
    FAILS(rankwise_join((const char*[]){"TIMEOUT", NULL}, &job), ARGUMENT, "NAME=VALUE");
    OK(rankwise_join((const char*[]){"RANK=0", "RANKWISE_SIZE=1", NULL}, &job));
    expect_job(job, 0);
}

static bool is_giving_up;

static bool attend(void) { return !is_giving_up; }

static void giving_up(void) {
    char id[RANKWISE_TEXT_SIZE];
    rankwise_comm* job;
    OK(rankwise_call_while_waiting(attend));
    FAILS(rankwise_call_while_waiting(attend), ARGUMENT, "too late");
    OK(rankwise_new_id(NULL, id));
    is_giving_up = true;
    FAILS(rankwise_join_id(id, 0, 2, NULL, &job), START, "interrupted");
}

int main(void) {
    OK(rankwise_join(NULL, &comm));
    OK(rankwise_rank(comm, &rank));
    by_id();
    by_store();
    settings();
    OK(rankwise_close(comm));
    giving_up();
    puts("passed");
}
