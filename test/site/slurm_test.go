package site_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/lexfs/lexfs/internal/jobtest"
)

func TestSlurm(t *testing.T) {
	t.Parallel()
	c := startCluster(t)

	// Slurm looks at time limits every 30 s, so these two wait while the others run.
	warned := c.prepare(t, "warned")
	array := warned.array(t)
	write(t, warned.path("app"), []byte(`#!/bin/sh
trap 'trap "" USR1; exec cp block.$SLURM_PROCID out/ckpt.$SLURM_PROCID' USR1
touch ready.$SLURM_PROCID
while :; do sleep 0.2 || true; done
`), 0o755)
	warned.submit(t, "lexfs run out --rules rules.toml -- srun ./app", "--ntasks=4", "--signal=USR1@600")
	late := c.prepare(t, "late")
	data := late.startWriting(t, "")
	warned.await(t, "ready.0", "ready.1", "ready.2", "ready.3")
	c.run(t, "scontrol", "update", "JobId="+warned.id, "TimeLimit=9")
	c.run(t, "scontrol", "update", "JobId="+late.id, "EndTime=now+2")

	t.Run("checkpoint and restart", func(t *testing.T) { testCheckpoint(t, c) })
	t.Run("tasks start in the mount", func(t *testing.T) { testInside(t, c) })
	t.Run("a heterogeneous job", func(t *testing.T) {
		b := c.prepare(t, "heterogeneous")
		b.submit(t, `lexfs run out -- srun --het-group=0,1 sh -c 'stat -f -c %T out >out/$(hostname)'`, "--nodes=1", "--nodelist=n1", ":", "--nodes=1", "--nodelist=n2")
		b.ends(t, "COMPLETED")
		mentions(t, string(read(t, b.out+"/n1")), "fuse")
		mentions(t, string(read(t, b.out+"/n2")), "fuse")
	})
	t.Run("cancelled", func(t *testing.T) { testCancel(t, c) })
	t.Run("prolog and epilog", func(t *testing.T) { testProlog(t, c) })
	t.Run("the epilog clears dead mounts", func(t *testing.T) {
		b := c.prepare(t, "killed")
		b.submit(t, `kill -KILL $(pgrep -f -- "^lexfs mount --job=$SLURM_JOB_ID ")
srun sh -c 'while stat -f out; do sleep 0.1; done; date >out/late || echo refused'
lexfs sync out`, "--comment=lexfs:out")
		b.ends(t, "FAILED")
		mentions(t, b.log(), "refused", "has died")
	})
	t.Run("mistakes in the comment", func(t *testing.T) { testBadComments(t, c) })
	t.Run("root is allowed", func(t *testing.T) { testAllowRoot(t, c) })
	t.Run("warned before the time limit", func(t *testing.T) {
		warned.ends(t, "COMPLETED")
		holds(t, filepath.Join(warned.out, "field.lat"), array)
	})
	t.Run("time limit", func(t *testing.T) { late.wasStopped(t, "TIMEOUT", data) })
	t.Run("no fusermount3", func(t *testing.T) { testNoHelper(t, c) })
}

// array writes a rule, and the four blocks of a 2 by 2 grid. It returns the global array.
func (b *batch) array(t *testing.T) []byte {
	t.Helper()
	const side, element = 128, 576
	write(t, b.path("rules.toml"), fmt.Appendf(nil, `[[array]]
blocks = "ckpt.{rank}"
file = "field.lat"
global = [%d, %[1]d]
grid = [2, 2]
element = %d
order = "fortran"
rank_order = "fortran"
`, side, element), 0o644)
	global := seed(t, b.dir, side*side*element)
	var blocks [4][]byte
	for site := range side * side {
		rank := site%side/(side/2) + 2*(site/side/(side/2))
		blocks[rank] = append(blocks[rank], global[site*element:][:element]...)
	}
	for rank, block := range blocks {
		write(t, b.path(fmt.Sprint("block.", rank)), block, 0o644)
	}
	return global
}

func testCheckpoint(t *testing.T, c *cluster) {
	b := c.prepare(t, "checkpoint")
	array := b.array(t)
	b.submit(t, `
lexfs doctor out
lexfs run out --rules rules.toml -- srun sh -c 'cp block.$SLURM_PROCID out/ckpt.$SLURM_PROCID && lexfs status out >status.$SLURM_PROCID'
lexfs check out
mkdir mnt0 mnt1
lexfs run out --rules rules.toml --mountpoint 'mnt{node}' --cpus 1 -- srun sh -c 'cmp block.$SLURM_PROCID mnt$SLURM_NODEID/ckpt.$SLURM_PROCID'
lexfs run out -- srun sh -c 'exit 7' || echo "status $?"`, "--ntasks-per-node=2", "--cpus-per-task=2")
	b.ends(t, "COMPLETED")
	holds(t, filepath.Join(b.out, "field.lat"), array)
	jobtest.WantNames(t, b.out, "field.lat field.lat.json")
	mentions(t, b.log(), "Slurm will start 2 daemons", "PrologFlags=Alloc is set", "mounted on every node",
		"field.lat: wrote 9 MiB", "field.lat: read 9 MiB", "complete", "status 7")
	mentions(t, string(read(t, b.path("status.3"))), "2 of 2 nodes up", " n1 ", " n2 ")
}

func testInside(t *testing.T, c *cluster) {
	b := c.prepare(t, "inside")
	write(t, filepath.Join(b.out, "app"), []byte("#!/bin/sh\nstat -f -c %T . >\"$1.$SLURM_PROCID\"\n"), 0o755)
	b.submit(t, `cd out
lexfs run . -- srun --ntasks 2 --label ./app 'a b'
lexfs run . -- sh -ec 'mkdir sub; srun -n 2 --cpu-bind none -o log -D sub ../app c; srun -D / pwd >root'`)
	b.ends(t, "COMPLETED")
	for _, name := range []string{"a b.0", "a b.1", "sub/c.0", "sub/c.1"} {
		mentions(t, string(read(t, filepath.Join(b.out, name))), "fuse")
	}
	holds(t, filepath.Join(b.out, "root"), []byte("/\n/\n"))
}

// With user_allow_other, Slurm itself can enter the prolog's mount.
func testAllowRoot(t *testing.T, c *cluster) {
	c.run(t, "sh", "-c", "echo user_allow_other >/etc/fuse.conf")
	b := c.prepare(t, "allowed")
	b.submit(t, `srun --output=task.%t stat -f -c %T .
lexfs sync .`, "--comment=lexfs:.")
	b.ends(t, "COMPLETED")
	mentions(t, string(read(t, b.path("task.1"))), "fuse")
}

func testCancel(t *testing.T, c *cluster) {
	plain, orphaned, graceful := c.prepare(t, "cancelled"), c.prepare(t, "orphaned"), c.prepare(t, "graceful")
	data := plain.startWriting(t, "")
	// Under proctrack/cgroup, the death of the script's shell kills all that it started.
	orphaned.startWriting(t, `trap 'sruns=$(pgrep -d, -P $!); kill -KILL $! $(pgrep -P $sruns) $(pgrep -P $!)' TERM`)
	array := graceful.array(t)
	graceful.submit(t, `exec lexfs run out --rules rules.toml -- srun sh -c '
trap "trap \"\" TERM; sleep 2; exec cp block.$SLURM_PROCID out/ckpt.$SLURM_PROCID" TERM
touch ready.$SLURM_PROCID
while :; do sleep 0.2; done'`, "--ntasks=4")
	graceful.await(t, "ready.0", "ready.1", "ready.2", "ready.3")

	c.run(t, "scancel", plain.id, orphaned.id, graceful.id)
	plain.wasStopped(t, "CANCELLED", data)
	orphaned.wasStopped(t, "CANCELLED", data)
	graceful.ends(t, "CANCELLED")
	holds(t, filepath.Join(graceful.out, "field.lat"), array)
}

// startWriting returns once each node has closed one file and is in the middle of another.
func (b *batch) startWriting(t *testing.T, first string) []byte {
	t.Helper()
	data := seed(t, b.dir, 5<<20)
	b.submit(t, first+`
lexfs run "$PWD/out" -- srun sh -c '
cp input out/closed.$SLURM_NODEID
exec 3>out/open.$SLURM_NODEID
cat input >&3
touch ready.$SLURM_NODEID
exec sleep 600' &
wait`)
	b.await(t, "ready.0", "ready.1")
	return data
}

func (b *batch) wasStopped(t *testing.T, state string, data []byte) {
	t.Helper()
	b.ends(t, state)
	for _, node := range []string{"0", "1"} {
		for name, status := range map[string]int{"closed.": 0, "open.": 1} {
			path := filepath.Join(b.out, name+node)
			holds(t, path, data)
			if r := jobtest.Lexfs(t, "check", path); r.Code != status {
				t.Errorf("check of %s%s exited %d, want %d: %s", name, node, r.Code, status, r.Stdout)
			}
		}
	}
}

func testProlog(t *testing.T, c *cluster) {
	b := c.prepare(t, "prolog")
	array := b.array(t)
	// The comment is data, whatever a shell would make of it.
	const name = `my 'run' $(touch ran) "%n"`
	must(t, os.Rename(b.out, b.path(name)))
	must(t, os.Symlink(name, b.out))
	b.submit(t, `srun sh -c 'cp block.$SLURM_PROCID out/ckpt.$SLURM_PROCID'
lexfs sync out`, "--ntasks=4", "--comment=lexfs:"+b.path(name)+":rules.toml")
	b.ends(t, "COMPLETED")
	holds(t, filepath.Join(b.out, "field.lat"), array)
	jobtest.WantNames(t, b.out, "field.lat field.lat.json")
	if owner := c.run(t, "stat", "--format=%U:%G", filepath.Join(b.out, "field.lat")); owner != "scientist:scientist\n" {
		t.Errorf("the checkpoint belongs to %s", owner)
	}
	for _, node := range []string{"n1", "n2"} {
		mentions(t, b.journal(t, node), "READY=1", "STOPPING=1", "unit ended: exit status 0")
	}
}

func (b *batch) journal(t *testing.T, node string) string {
	t.Helper()
	return string(read(t, filepath.Join(b.cluster.dir, "journal-"+b.id+"-"+node+".log")))
}

// A mistake must drain no node, and the job must learn of it from lexfs sync.
func testBadComments(t *testing.T, c *cluster) {
	private := filepath.Join(c.dir, "private")
	must(t, os.Mkdir(private, 0o700))
	causes := map[*batch]string{}
	for i, mistake := range []struct{ comment, cause string }{
		{"lexfs:", ""},
		{"lexfs:absent", "absent"},
		{"lexfs:out:absent.toml", "absent.toml"},
		{"lexfs:.", "user_allow_other"},
		{"lexfs:" + private, "permission denied"},
	} {
		b := c.prepare(t, fmt.Sprint("mistake", i))
		b.submit(t, "lexfs sync out", "--comment="+mistake.comment)
		causes[b] = mistake.cause
	}
	for b, cause := range causes {
		b.ends(t, "FAILED")
		mentions(t, b.log(), "lexfs sync:")
		if cause != "" {
			mentions(t, strings.ToLower(b.journal(t, "n1")), cause)
		}
	}
	jobtest.WantNames(t, private, "")
}
