/* Threads make their first calls at once, on two cards, and each must get its own messages. For test_programs.py. */

#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "product.h"

enum { THREADS = 6, CALLS = 300 };

static void *work(void *argument) {
    const int number = *(const int *)argument;
    turnout_product_options options = turnout_product_defaults();
    options.workspace = (void *)4096;
    options.workspace_bytes = turnout_product_workspace_size();
    for (int n = 0; n < CALLS; n++) {
        const int64_t rows = 1000 * (number + 1) + n % 100, depth = n % 3 ? 64 : 32, columns = n % 7 ? 16 : 40;
        int64_t shapes[3][2] = {{rows, depth}, {16, depth}, {rows, columns}};
        DLTensor tensors[3];
        char mine[32];
        for (int at = 0; at < 3; at++) {
            void *address = (void *)((uintptr_t)(at + 1) << 40);
            const DLTensor made = {address, {kDLCUDA, number % 2}, 2, {kDLFloat, 16, 1}, shapes[at], NULL, 0};
            tensors[at] = made;
        }
        const turnout_status status = turnout_product(&tensors[0], &tensors[1], &tensors[2], &options, NULL);
        snprintf(mine, sizeof mine, "got a (%d, ", (int)rows);
        if (columns <= 32 ? status.code != TURNOUT_OK : !strstr(status.message, mine)) return argument;
    }
    return NULL;
}

int main(void) {
    pthread_t threads[THREADS];
    int numbers[THREADS], right = 0;
    for (int n = 0; n < THREADS; n++) {
        numbers[n] = n;
        pthread_create(&threads[n], NULL, work, &numbers[n]);
    }
    for (int n = 0; n < THREADS; n++) {
        void *failed = NULL;
        pthread_join(threads[n], &failed);
        right += !failed;
    }
    printf("%d of %d\n", right, THREADS);
    return 0;
}
