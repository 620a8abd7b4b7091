/* The first process of the emulated machine: runs every program in /tests, then powers off. */

#include <glob.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/reboot.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

int main(void) {
  glob_t tests = {0};
  if (mount("proc", "/proc", "proc", 0, NULL) != 0) perror("/proc");
  glob("/tests/*", 0, NULL, &tests);
  for (size_t at = 0; at < tests.gl_pathc; at++) {
    const char* test = tests.gl_pathv[at];
    int status = -1;
    if (fork() == 0) {
      execl(test, test, "--color=never", (char*)NULL);
      perror(test);
      _exit(127);
    }
    wait(&status);
    if (status != 0) fprintf(stderr, "%s ended with wait status %#x\n", test, status);
  }
  tcdrain(STDOUT_FILENO);
  /* Anywhere else, this would switch off a real machine. */
  return getpid() == 1 ? reboot(RB_POWER_OFF) : 1;
}
