// Each rank reads, through Slurm's library for PMI-2, what the next rank stored.
#include <slurm/pmi2.h>
#include <stdio.h>

int main(void) {
    int spawned, size, rank, number, length;
    char job[64], key[16], value[16];
    int failed = PMI2_Init(&spawned, &size, &rank, &number) || PMI2_Job_GetId(job, sizeof job);
    snprintf(key, sizeof key, "key-%d", rank);
    snprintf(value, sizeof value, "from-%d", rank);
    failed = failed || PMI2_KVS_Put(key, value) || PMI2_KVS_Fence();
    snprintf(key, sizeof key, "key-%d", (rank + 1) % size);
    failed = failed || PMI2_KVS_Get(job, PMI2_ID_NULL, key, value, sizeof value, &length);
    printf("%d/%d=%s\n", rank, size, value);
    return failed || PMI2_Finalize();
}
