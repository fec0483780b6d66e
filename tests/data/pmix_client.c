/* Uses OpenPMIx's client library directly, as three ranks. Prints what each request gave. */
#include <pmix.h>
#include <stdio.h>

static pmix_proc_t self;

/* Ranks 0 and 2 exchange a value around a fence that rank 1 never enters. */
static void fence_without_rank_1(pmix_proc_t pair[2], pmix_proc_t *partner)
{
    pmix_value_t mine = {.type = PMIX_UINT32, .data.uint32 = 100 + self.rank}, *theirs;
    PMIx_Put(PMIX_GLOBAL, "test.value", &mine);
    PMIx_Commit();
    if (PMIx_Fence(pair, 2, NULL, 0) == PMIX_SUCCESS &&
        PMIx_Get(partner, "test.value", NULL, 0, &theirs) == PMIX_SUCCESS)
        printf("%u: read %u\n", self.rank, theirs->data.uint32);
    printf("%u: absent key %d\n", self.rank, PMIx_Get(partner, "test.absent", NULL, 0, &theirs));
}

/* Each brings a local id to a group, and reads the other's by the group's context id. */
static void form_group(pmix_proc_t pair[2], pmix_proc_t *partner)
{
    size_t local_id = 200 + self.rank, count;
    pmix_info_t brought, options[2], within, *results;
    pmix_data_array_t array = {.type = PMIX_INFO, .size = 1, .array = &brought};
    pmix_value_t *theirs;

    PMIx_Info_load(&brought, PMIX_GROUP_LOCAL_CID, &local_id, PMIX_SIZE);
    PMIx_Info_load(&options[0], PMIX_GROUP_ASSIGN_CONTEXT_ID, NULL, PMIX_BOOL);
    PMIx_Info_load(&options[1], PMIX_GROUP_INFO, &array, PMIX_DATA_ARRAY);
    if (PMIx_Group_construct("pair", pair, 2, options, 2, &results, &count) != PMIX_SUCCESS)
        return;
    for (size_t at = 0; at < count; at++) {
        if (!PMIX_CHECK_KEY(&results[at], PMIX_GROUP_CONTEXT_ID))
            continue;
        PMIx_Info_load(&within, PMIX_GROUP_CONTEXT_ID, &results[at].value.data.size, PMIX_SIZE);
        PMIX_INFO_SET_QUALIFIER(&within);
        if (PMIx_Get(partner, PMIX_GROUP_LOCAL_CID, &within, 1, &theirs) == PMIX_SUCCESS)
            printf("%u: partner's id %zu\n", self.rank, theirs->data.size);
    }
    PMIx_Group_destruct("pair", NULL, 0);
}

int main(void)
{
    if (PMIx_Init(&self, NULL, 0) != PMIX_SUCCESS)
        return 1;
    if (self.rank == 1) {
        pmix_info_t *results;
        size_t count;
        printf("1: allocation %d\n",
               PMIx_Allocation_request(PMIX_ALLOC_NEW, NULL, 0, &results, &count));
    } else {
        pmix_proc_t pair[] = {self, self};
        pair[0].rank = 0;
        pair[1].rank = 2;
        fence_without_rank_1(pair, &pair[self.rank == 0]);
        form_group(pair, &pair[self.rank == 0]);
    }
    return PMIx_Finalize(NULL, 0) != PMIX_SUCCESS;
}
