package site_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/jobtest"
)

// home is an ordinary user's directory, with a copy of lexfs and an empty "out".
type home struct{ dir string }

func newHome(t *testing.T) home {
	t.Helper()
	jobtest.NeedRoot(t)
	jobtest.NeedFUSE(t)
	jobtest.Need(t, "unshare", "ip", "setpriv", "fusermount3", "nsenter", "pgrep")
	h := home{publicDir(t)}
	write(t, filepath.Join(h.dir, "lexfs"), read(t, jobtest.Binary(t)), 0o755)
	must(t, os.Mkdir(filepath.Join(h.dir, "out"), 0o755))
	succeed(t, command("", "chown", "-R", "nobody:", h.dir))
	return h
}

// shell runs script as nobody, on a private machine on which root has run setup.
func (h home) shell(t *testing.T, setup, script string) jobtest.Result {
	t.Helper()
	cmd := command(h.dir, "unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-ec", `
ip link set lo up
mount -t tmpfs tmpfs /run
mknod -m 666 /run/fuse c 10 229
mount --bind /run/fuse /dev/fuse
eval "$0"
setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups sh -ec "$1"`, setup, script)
	cmd.Env = append(cmd.Env, "PATH="+h.dir+":/usr/sbin:/usr/bin:/sbin:/bin", "HOME="+h.dir, "TMPDIR="+h.dir, "LEXFS_MEMORY=64M")
	return jobtest.Spawn(t, cmd).Wait()
}

func TestOrdinaryUser(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	data := seed(t, h.dir, 9<<20)
	r := h.shell(t, "", `
lexfs doctor out
lexfs run out -- sh -c 'cp input out/one && lexfs sync out && grep "$PWD/out " /proc/self/mounts'
lexfs run out --local-nodes 2 -- sh -c 'cp input $LEXFS_DIR/0/two && cmp input $LEXFS_DIR/1/two'

mounted() { grep -q "$PWD/out " /proc/self/mounts; }
lexfs mount out out & daemon=$!
until mounted; do sleep 0.05; done
cp input out/three
lexfs unmount out
wait $daemon

lexfs mount out out & daemon=$!
until mounted; do sleep 0.05; done
kill -KILL $daemon
wait $daemon || true
lexfs doctor out || echo "doctor: status $?"
lexfs run out -- cp input out/four
lexfs clean out
lexfs check out
if mounted; then exit 9; fi`)
	if r.Code != 0 {
		t.Fatalf("status %d:\n%s", r.Code, r.Stdout)
	}
	mentions(t, r.Stdout, "fusermount3 is setuid root", "found it whole", "user_id=65534", "daemon that has died", "doctor: status 3")
	jobtest.WantNames(t, filepath.Join(h.dir, "out"), "four one three two")
	for name := range strings.FieldsSeq("one two three four") {
		holds(t, filepath.Join(h.dir, "out", name), data)
	}
}

func TestNamesCannotDriveTheTerminal(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	write(t, filepath.Join(h.dir, "rules.toml"), []byte(`[[array]]
blocks = "b{step}.{rank}"
file = "c{step}.lat"
global = [4]
grid = [2]
element = 1
order = "c"
rank_order = "c"
`), 0o644)
	log := h.succeed(t, "", `export N="$(printf 'a\033[2J\302\233\nforged')"
mkdir -m 555 "out/$N"
lexfs doctor "out/$N" --namespace never || :
lexfs run "out/$N" -- true || :
chmod 755 "out/$N"
lexfs run "out/$N" -- true
lexfs run out --rules rules.toml -- sh -c 'for r in 0 1; do printf a >"out/b$N.$r"; done; printf abc >"out/b$N.0"
lexfs status out
lexfs status out --watch --json | head -1' || :
lexfs clean out`)
	mentions(t, log, "lexfs: warning: nothing came", "lexfs: error: ", `"ca\x1b[2J\u009b\nforged.lat"`, "failure  mount point")
	if strings.ContainsAny(log, "\x1b\u009b") || strings.Contains(log, "\nforged") {
		t.Errorf("a name came out raw: %q", log)
	}
}

func TestDoctor(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	for name, c := range map[string]struct {
		setup, script string
		code          int
		want          []string
	}{
		"warnings alone":     {"", "", exit.OK, []string{"other nodes cannot reach", "found it whole"}},
		"no access to FUSE":  {"chmod 600 /dev/fuse", "", exit.Unable, []string{"mode 0666", "not tried"}},
		"a disarmed helper":  {"", "exec setpriv --no-new-privs ", exit.OK, []string{"NoNewPrivs", "in a user namespace", "found it whole"}},
		"a read-only input":  {"", "trap 'chmod u+w out' EXIT; chmod a-w out; ", exit.OK, []string{"--state", "listed the directory"}},
		"a missing launcher": {"", "FLUX_URI=local:///absent ", exit.OK, []string{"flux is not on the PATH", "mounted on this node"}},
		"a broken launcher":  {"", `lexfs() { command lexfs "$@" --launcher false; }; `, exit.Unable, []string{"on every node", "--launcher"}},
	} {
		t.Run(name, func(t *testing.T) {
			r := h.shell(t, c.setup, c.script+"lexfs doctor --json out")
			var result struct {
				OK       bool
				Findings []struct{ Level, Found, Advice string }
			}
			must(t, json.Unmarshal([]byte(r.Stdout), &result))
			if r.Code != c.code || result.OK != (c.code == exit.OK) {
				t.Errorf("status %d, want %d:\n%s", r.Code, c.code, r.Stdout)
			}
			for _, f := range result.Findings {
				if f.Level != "ok" && f.Advice == "" {
					t.Errorf("no advice for %q", f.Found)
				}
			}
			mentions(t, r.Stdout, c.want...)
			jobtest.WantNames(t, filepath.Join(h.dir, "out"), "")
			jobtest.WantNames(t, h.dir, "lexfs out")
		})
	}
	for _, backing := range []string{"absent", "lexfs"} {
		if r := h.shell(t, "", "lexfs doctor "+backing); r.Code != exit.Usage || !strings.Contains(r.Stderr, "name the directory") {
			t.Errorf("%s: status %d: %s", backing, r.Code, r.Stderr)
		}
	}
}

func TestAllowRootKeepsOtherUsersOut(t *testing.T) {
	t.Parallel()
	jobtest.NeedRoot(t)
	jobtest.Need(t, "setpriv", "setfattr")
	jobtest.NeedFUSE(t)
	dir := publicDir(t)
	must(t, os.Chmod(dir, 0o777))
	write(t, filepath.Join(dir, "file"), []byte("text"), 0o666)
	t.Cleanup(func() { jobtest.ForceUnmount(dir) })
	r := succeed(t, command("", jobtest.Binary(t), "run", dir, "--allow-root", "--", "sh", "-c", `
cd "$LEXFS_DIR" && cat file || exit
for call in 'cat file' 'ls' 'stat .' 'touch new' 'mkdir new' 'mkfifo new' 'ln -s file new' 'rm file' 'mv file new' 'touch .' 'chmod 700 .' \
	'setfattr -n user.x .' 'getfattr -d .'; do
	setpriv --reuid=nobody $call && echo " allowed: $call"
done; true`))
	if r.Stdout != "text" {
		t.Errorf("got %q", r.Stdout)
	}
	jobtest.WantNames(t, dir, "file")
}
