package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing/lustre"
	"github.com/lexfs/lexfs/internal/mounts"
	"github.com/lexfs/lexfs/internal/size"
)

// filesystems is keyed by the type that statfs gives.
var filesystems = map[uint32]struct {
	name  string
	local bool
}{
	lustre.SuperMagic:          {"Lustre", false},
	0x47504653:                 {"GPFS", false},
	0x19830326:                 {"BeeGFS", false},
	unix.CEPH_SUPER_MAGIC:      {"CephFS", false},
	unix.NFS_SUPER_MAGIC:       {"NFS", false},
	unix.FUSE_SUPER_MAGIC:      {"a FUSE filesystem", false},
	unix.EXT4_SUPER_MAGIC:      {"ext4", true},
	unix.XFS_SUPER_MAGIC:       {"XFS", true},
	unix.BTRFS_SUPER_MAGIC:     {"Btrfs", true},
	0x2fc12fc1:                 {"ZFS", true},
	unix.TMPFS_MAGIC:           {"tmpfs", true},
	unix.OVERLAYFS_SUPER_MAGIC: {"overlayfs", true},
}

func (e *exam) backing(context.Context) {
	if mounts.Stale(e.Backing) {
		e.fail(fmt.Sprintf("%q is the mount of a daemon that has died", e.Backing),
			"Remove it with fusermount3 -uz, as lexfs run would, and then see what was lost with lexfs check")
		return
	}
	var fs unix.Statfs_t
	if err := cmp.Or(unix.Statfs(e.Backing, &fs), unix.Access(e.Backing, unix.R_OK|unix.X_OK)); err != nil {
		e.fail(fmt.Sprintf("%q: %v", e.Backing, err), "Name a directory that you can read")
		return
	}
	kind := filesystems[uint32(fs.Type)]
	free := int64(fs.Bavail) * fs.Bsize
	found := fmt.Sprintf("%q is on %s, with %s free", e.Backing, cmp.Or(kind.name, fmt.Sprintf("a filesystem of type %#x", fs.Type)), size.Format(free))
	switch {
	case kind.local && e.several():
		e.warn(found+"; other nodes may not see it", "Choose a directory on the parallel filesystem")
	case fs.Blocks > 0 && free < 1<<30:
		e.warn(found, "Make room: a checkpoint's old file stays until the new one is whole")
	default:
		e.ok("%s", found)
	}

	if err := unix.Access(e.Backing, unix.W_OK); err != nil {
		e.readOnly = true
		e.warn("it cannot be written: "+err.Error(), "To read from it, give lexfs run a --state and a --mountpoint that you can write")
	}
	e.leftovers()
}

func (e *exam) leftovers() {
	dir, err := os.Open(e.Backing)
	if err != nil {
		return
	}
	defer dir.Close()
	// In batches: scratch directories can hold millions of names.
	for err == nil {
		var names []string
		names, err = dir.Readdirnames(4096)
		for _, name := range names {
			if strings.HasPrefix(name, ".lexfs-") {
				e.warn(fmt.Sprintf("it holds %q, of a job that is running or did not end well", name),
					"See which files are damaged with lexfs check; lexfs clean removes what dead jobs left")
				return
			}
		}
	}
}

func (e *exam) striping(context.Context) {
	s := e.Daemon.Striping
	s.Nodes, s.Extent = max(e.Nodes, e.LocalNodes, 1), e.Daemon.Extent
	if e.launcher != nil {
		s.Nodes = max(e.launcher.Nodes, 1)
	}
	switch found, advice, err := lustre.Describe(e.Backing, s); {
	case mounts.Stale(e.Backing):
	case errors.Is(err, lustre.ErrNotLustre):
		e.ok("not Lustre, so extents are dealt round the nodes and no layout is set")
	case err != nil:
		e.warn(err.Error(), "Look at it with lfs getstripe -d")
	case advice != "":
		e.warn(found, advice)
	default:
		e.ok("%s", found)
	}
}
