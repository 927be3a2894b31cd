// Runs its arguments under a seccomp filter. The calls in the list CALLS get the action LISTED, and the rest get OTHERS.
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define ALLOW SECCOMP_RET_ALLOW
#define KILL SECCOMP_RET_KILL_PROCESS
#define REFUSE (SECCOMP_RET_ERRNO | EPERM)

int main(int count, char **arguments) {
    unsigned calls[] = {CALLS};
    struct sock_filter steps[512] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0)};
    unsigned short len = 1;
    for (unsigned index = 0; index < sizeof calls / sizeof *calls; index++) {
        steps[len++] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, calls[index], 0, 1);
        steps[len++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, LISTED);
    }
    steps[len++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, OTHERS);
    struct sock_fprog program = {len, steps};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program)) return 99;
    return execv(arguments[1], arguments + 1);
}
