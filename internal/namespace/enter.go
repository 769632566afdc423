package namespace

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"

	"github.com/moby/sys/mountinfo"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/mounts"
)

// Prefix returns the start of a command line that runs a command in the namespace of a `lexfs run`. The
// command's directory and then the command itself follow it.
func Prefix(lexfs, run string) []string { return []string{lexfs, Command, "enter", run} }

// Enter returns nil if this process is in the namespace. Otherwise it runs its own command line again in
// there, and returns only if it cannot.
func Enter(run string) error {
	n, err := Dial(run)
	if err != nil {
		return err
	}
	n.Close()
	if n.holder.Mounts == ownMounts() {
		return nil
	}
	nsenter, err := exec.LookPath("nsenter")
	if err != nil {
		nsenter = "/usr/bin/nsenter" // srun --export=NONE gives tasks no PATH
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	args := []string{"nsenter", "--target", strconv.Itoa(n.holder.Pid), "--user", "--mount", "--preserve-credentials", "--", self}
	return fmt.Errorf("cannot run %s: %w", nsenter, unix.Exec(nsenter, append(args, os.Args[1:]...), os.Environ()))
}

// Find returns a path by which this user's other processes reach a mount that a namespace has at dir.
func Find(dir string) (path string, ok bool) {
	all, _ := procfs.AllProcs() // without /proc there is no namespace either
	for _, p := range all {
		if args, _ := p.CmdLine(); !slices.Equal(args, []string{"lexfs", Command, "hold"}) {
			continue
		}
		path = fmt.Sprintf("/proc/%d/root%s", p.PID, dir)
		table, _ := os.ReadFile(fmt.Sprintf("/proc/%d/mountinfo", p.PID)) // the process may have ended
		found, _ := mountinfo.GetMountsFromReader(bytes.NewReader(table), mountinfo.FSTypeFilter("fuse."+mounts.Subtype))
		if slices.ContainsFunc(found, func(m *mountinfo.Info) bool { return m.Mountpoint == dir }) && unix.Statfs(path, new(unix.Statfs_t)) == nil {
			return path, true
		}
	}
	return "", false
}
