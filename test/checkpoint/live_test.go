package checkpoint

import (
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/lexfs/lexfs/internal/jobtest"
)

func expectVerdicts(t *testing.T, dir string, status int, want map[string]string, flags ...string) {
	t.Helper()
	r := jobtest.Lexfs(t, append([]string{"check", "--json", dir}, flags...)...)
	var result struct {
		Files []struct{ Path, Status string }
	}
	must(t, json.Unmarshal([]byte(r.Stdout), &result))
	got := map[string]string{}
	for _, f := range result.Files {
		got[strings.TrimPrefix(f.Path, dir+"/")] = f.Status
	}
	if !maps.Equal(got, want) || r.Code != status {
		t.Errorf("%s: got %v and status %d, want %v and %d\n%s", dir, got, r.Code, want, status, r.Stderr)
	}
}

func TestCheckAgreesInsideAndOutsideAMount(t *testing.T) {
	for name, flags := range map[string][]string{"state in the backing": nil, "state elsewhere": {"--state", t.TempDir()}} {
		t.Run(name, func(t *testing.T) {
			rules := rulesFile(t, rule("c.{step}.{rank}", "c.{step}.lat", "4", "2", 1))
			job := jobtest.Start(t, jobtest.Options{Nodes: 2, Flags: append([]string{"--rules", rules}, flags...)})
			write := func(node int, name string) { must(t, os.WriteFile(job.Path(node, name), []byte("ab"), 0o644)) }
			must(t, os.Mkdir(job.Path(0, "sub"), 0o755))
			write(0, "synced")
			write(0, "c.1.0")
			write(1, "c.1.1")
			shell(t, nil, "lexfs", "sync", job.Mounts[0])
			flying, err := os.Create(job.Path(1, "sub/flying")) // it would be synced soon after a close
			must(t, err)
			defer flying.Close()
			_, err = flying.WriteString("ab")
			must(t, err)
			write(1, "c.2.1")

			want := map[string]string{"synced": "unverified", "c.1.lat": "complete", "sub/flying": "incomplete", "c.2.lat": "incomplete"}
			expectVerdicts(t, job.Mounts[0], 1, want)
			expectVerdicts(t, job.Backing, 1, want, flags...)
			expectVerdicts(t, job.Path(1, "sub"), 1, map[string]string{"flying": "incomplete"})
			if out := shell(t, nil, "lexfs", "check", job.Mounts[1], "--latest", "c.*"); out != job.Path(1, "c.1.lat")+"\n" {
				t.Errorf("the latest is %q", out)
			}
			if r := jobtest.Lexfs(t, "check", job.Path(1, "c.1.0")); r.Code != 2 || !strings.Contains(r.Stderr, "block name") {
				t.Errorf("for a block name: %+v", r)
			}
			if r := jobtest.Lexfs(t, "convert", "split", job.Backing, job.Path(0, "a/b/c"), "--rules", rules); r.Code != 2 {
				t.Errorf("converting into the mount: %+v", r)
			}
			// From above, the survey must hand each mount to its daemon.
			both := map[string]string{}
			for name, status := range want {
				both["0/"+name], both["1/"+name] = status, status
			}
			expectVerdicts(t, filepath.Dir(job.Mounts[0]), 1, both)

			for _, daemon := range job.Daemons {
				daemon.Signal(syscall.SIGSTOP) // so that neither outlives the other and tidies up
			}
			for _, daemon := range job.Daemons {
				daemon.Signal(syscall.SIGKILL)
			}
			job.Wait()
			flying.Close()
			expectVerdicts(t, job.Backing, 1, want, flags...)
			join := append([]string{"convert", "join", job.Backing, t.TempDir(), "--rules", rulesFile(t, rule("sub/flying", "g", "2", "1", 1))}, flags...)
			must(t, os.Truncate(job.Backing+"/sub/flying", 2))
			if r := jobtest.Lexfs(t, join...); r.Code != 1 || !strings.Contains(r.Stderr, "flying is incomplete") {
				t.Errorf("joining a block that the job never synced: %+v", r)
			}
			if r := jobtest.Lexfs(t, "check", filepath.Dir(job.Mounts[0])); r.Code != 3 || !strings.Contains(r.Stderr, "lexfs unmount") {
				t.Errorf("above a dead mount: %+v", r)
			}
			if r := jobtest.Lexfs(t, "check", job.Mounts[0]); r.Code != 3 || !strings.Contains(r.Stderr, "only the mount point") {
				t.Errorf("under a dead mount: %+v", r)
			}
		})
	}
}

func TestCheckUnderAMountOverTheBacking(t *testing.T) {
	dir := mountableDir(t)
	out := shell(t, nil, "lexfs", "run", dir, "--", "sh", "-c",
		`cd "$LEXFS_DIR" && echo x > f && ! lexfs check . && lexfs sync "$LEXFS_DIR" >&2 && lexfs check f`)
	if !strings.HasPrefix(out, "incomplete   f: job ") || !strings.HasSuffix(out, "\nunverified   f\n") {
		t.Errorf("check printed %q", out)
	}
}

func TestCheckSeesUnderADeadMountOverTheBacking(t *testing.T) {
	dir := mountableDir(t)
	daemon := jobtest.Spawn(t, jobtest.Command(t, "mount", dir, dir, "--memory", "64MiB"))
	jobtest.Eventually(t, "the mount", func() bool { return jobtest.Mounted(dir) })
	must(t, os.WriteFile(dir+"/flying", []byte("x"), 0o644))
	daemon.Signal(syscall.SIGKILL)
	daemon.Wait()
	expectVerdicts(t, dir, 1, map[string]string{"flying": "incomplete"})
}
