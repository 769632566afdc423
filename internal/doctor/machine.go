package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/mounts"
	"github.com/lexfs/lexfs/internal/preload"
	"github.com/lexfs/lexfs/internal/site"
	"github.com/lexfs/lexfs/internal/size"
)

const withoutFUSE = "Until then, --fallback direct runs jobs without lexfs, and lexfs convert joins their block files"

func (e *exam) fuse(context.Context) {
	device, err := os.OpenFile("/dev/fuse", os.O_RDWR, 0)
	switch {
	case errors.Is(err, fs.ErrPermission):
		e.fail(err.Error(), "Ask the administrators to give /dev/fuse mode 0666 on the compute nodes. "+withoutFUSE)
		return
	case err != nil:
		e.fail(err.Error(), "Ask the administrators to load the fuse module; give a container the device /dev/fuse. "+withoutFUSE)
		return
	}
	_ = device.Close()
	if os.Geteuid() == 0 {
		e.ok("/dev/fuse opens, and root needs no helper to mount")
		return
	}
	helper, err := exec.LookPath("fusermount3")
	if err != nil {
		helper, err = exec.LookPath("fusermount")
	}
	// The trial mount has the last word: a site may wrap the helper, or give it capabilities.
	switch {
	case err != nil:
		e.warn("fusermount3 is not on the PATH", "Load its module, or ask the administrators to install fuse3")
	case !setuidRoot(helper):
		e.warn(helper+" is not setuid root", "Put the system's fusermount3 first on the PATH, or ask the administrators to make it setuid")
	case setting(contents("/proc/self/status"), "NoNewPrivs", ":") == "1":
		e.warn("this process has NoNewPrivs set, which disarms "+helper, "Start lexfs outside the container or sandbox, and bind its mount in")
	default:
		e.ok("/dev/fuse opens, and %s is setuid root", helper)
	}
}

// mountpoint tries the helper where the job will mount, since the trial mount is made in another directory.
func (e *exam) mountpoint(context.Context) {
	dir := mounts.ForNode(cmp.Or(e.Mountpoint, e.Backing), 0)
	if _, err := os.Stat(dir); err != nil || e.failed || e.Namespace == "always" || e.LocalNodes > 0 {
		return // the trial covers these
	}
	if _, inUse := mounts.Containing(mounts.Resolve(dir)); inUse {
		return
	}
	switch why := mounts.TryHelper(mounts.Resolve(dir)); {
	case why == nil:
		e.ok("%q can be mounted over", dir)
	case e.Namespace == "never":
		e.fail(why.Error(), "Leave out --namespace never, or "+mounts.Alternative())
	default:
		e.Namespace = "always"
		e.warn(why.Error(), "lexfs run will mount in a user namespace, where setuid programs and ssh do not work. If the job needs them, "+mounts.Alternative())
	}
}

func setuidRoot(path string) bool {
	var file unix.Stat_t
	var mount unix.Statfs_t
	return unix.Stat(path, &file) == nil && file.Uid == 0 && file.Mode&unix.S_ISUID != 0 &&
		unix.Statfs(path, &mount) == nil && mount.Flags&unix.ST_NOSUID == 0
}

func (e *exam) kernel(context.Context) {
	e.judgeKernel(contents("/proc/sys/kernel/osrelease"))
	var files unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &files) == nil && files.Max < 4096 {
		e.warn(fmt.Sprintf("a process may open only %d files, and a daemon needs one for each peer and each open file", files.Max),
			"Ask the administrators to raise the hard limit (ulimit -Hn) to 65536")
	}
}

func (e *exam) judgeKernel(release string) {
	var major, minor int
	if _, err := fmt.Sscanf(release, "%d.%d", &major, &minor); err == nil && (major < 4 || major == 4 && minor < 20) {
		e.warn("Linux "+release+" cuts FUSE writes to 128 KiB, unless its vendor has lifted that",
			"Expect lower rates, and measure them with lexfs bench. Linux 4.20 passes 1 MiB")
		return
	}
	e.ok("Linux %s", release)
}

func (e *exam) network(context.Context) {
	addr, err := site.ListenAddr(e.Daemon.Listen, e.Daemon.Interface)
	if err == nil && e.Daemon.Listen != "" {
		var l net.Listener
		if l, err = net.Listen("tcp", addr); err == nil {
			_ = l.Close()
			e.ok("daemons will listen on %s", addr)
			return
		}
	}
	var links []site.Link
	if err == nil {
		links, err = site.ChooseLinks(e.Daemon.Interface)
	}
	switch {
	case err == nil:
		e.judgeLink(links[0], links[1:]...)
	case e.several():
		e.fail(err.Error(), "Name the compute network with --interface")
	default:
		e.warn(err.Error(), "A job of one node needs no network. For more, name the compute network with --interface")
	}
}

func (e *exam) judgeLink(link site.Link, others ...site.Link) {
	found := fmt.Sprintf("daemons will use %s (%s)", link.Name, link.Addr)
	if link.Speed > 0 {
		found += fmt.Sprintf(" at %g Gb/s", float64(link.Speed)/1000)
	}
	for _, other := range others {
		found += fmt.Sprintf(" and %s (%s)", other.Name, other.Addr)
	}
	switch {
	case link.Addr.IsLoopback():
		e.warn(found+", which other nodes cannot reach", "For a job of several nodes, name the compute network with --interface")
	case link.Speed > 0 && link.Speed < 10_000:
		e.warn(found+", which nearly all of a job's data will cross", "If the nodes have a faster network, name it with --interface")
	default:
		e.ok("%s", found)
	}
}

func (e *exam) memory(context.Context) {
	limit, cgroup := site.MemoryLimit()
	e.judgeMemory(limit, cgroup, e.Daemon.Memory)
}

func (e *exam) judgeMemory(limit int64, cgroup bool, budget int64) {
	source := "this machine has"
	if cgroup {
		source = "the cgroup's limit is"
	}
	found := fmt.Sprintf("%s %s; a daemon's budget is %s", source, size.Format(limit), size.Format(budget))
	switch {
	case budget > limit/2:
		e.warn(found, "Lower --memory or ask the scheduler for more: when the limit is passed, the application may be killed")
	case budget < 256<<20:
		e.warn(found, "Large files will be flushed in small pieces. Give --memory 1GiB or more, and ask the scheduler for that much extra")
	default:
		e.ok("%s", found)
	}
}

func (e *exam) interposer(ctx context.Context) {
	if !e.MPI {
		return
	}
	switch library, err := preload.Build(ctx, e.MPICC); {
	case err != nil:
		e.fail(err.Error(), "Load the application's MPI module, or name its compiler with --mpicc")
	case preload.NodeLocal(library):
		e.warn("built as "+library, preload.NodeLocalWarning)
	default:
		e.ok("built as %s", library)
	}
}
