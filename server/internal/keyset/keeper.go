package keyset

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/host/bounded"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/server/internal/ca"
	"github.com/kubeletca/kubelet-ca/server/internal/loop"
)

const (
	pollInterval = time.Second
	storeTimeout = 5 * time.Second
)

// ErrBadSeed marks CA files that cannot seed a keyset.
var ErrBadSeed = errors.New("cannot seed the keyset")

// nothingNewer marks a store that was read, and has no keyset or an older one. It hides no order from this replica.
type nothingNewer struct{ error }

func (n nothingNewer) Unwrap() error { return n.error }

// A Keeper is one replica's hold on the keyset. It follows the store, and keeps
// the last good keyset in memory and on disk for when the store fails.
type Keeper struct {
	Store     Store
	CacheFile string
	Keys      ca.Keys
	// Seed makes the first keyset. It is never called once a cache exists.
	Seed func(context.Context) (*Keyset, error)
	Log  *slog.Logger
	Now  func() time.Time
	// Changed fires after Current changes.
	Changed loop.Signal

	current  atomic.Pointer[Snapshot]
	storeErr atomic.Pointer[error]

	mu      sync.Mutex // orders loads and saves, so that an old load never follows a newer save
	applied []byte
	seeded  bool
	// followed is the store's version at the last read that was applied, in this run.
	followed Version
	// begun counts the reads of the store, and lastErr is the last one's outcome.
	begun   atomic.Uint64
	lastErr error
	// uncached keeps a failure that lasts from being logged each second.
	uncached bool
}

// Open reads the cache, then the store. It fails only if there is no keyset and waiting will not bring one.
func (k *Keeper) Open(ctx context.Context) error {
	data, cacheErr := bounded.ReadFile(k.CacheFile, bounded.Large)
	k.seeded = !errors.Is(cacheErr, fs.ErrNotExist)
	if cacheErr == nil {
		cacheErr = k.apply(ctx, data, k.CacheFile)
	}
	if k.seeded && cacheErr != nil {
		k.Log.Error("the keyset's cache is unusable", "error", cacheErr)
	}
	_, _, err := k.Refresh(ctx)
	if k.Current() == nil && (errors.Is(err, ErrUnreadable) || errors.Is(err, ErrBadSeed)) {
		return err
	}
	return nil
}

// Run follows the store until ctx ends.
func (k *Keeper) Run(ctx context.Context) {
	loop.Repeat(ctx, nil, func() time.Duration {
		_, _, _ = k.Refresh(ctx) // it logs and keeps its error
		return pollInterval
	})
}

// Current returns the last good keyset, or nil if there has been none.
func (k *Keeper) Current() *Snapshot { return k.current.Load() }

// Require is Current, with a refusal in place of nil.
func (k *Keeper) Require() (*Snapshot, error) {
	if s := k.Current(); s != nil {
		return s, nil
	}
	return nil, refusal.New(refusal.SignerUnavailable, "the server has no keyset yet").Because(k.StoreError())
}

// StoreError says why the last look at the store failed, if it did.
func (k *Keeper) StoreError() error {
	if err := k.storeErr.Load(); err != nil {
		return *err
	}
	return nil
}

// Refresh reads the store now, and returns its keyset with the version to Commit against.
func (k *Keeper) Refresh(ctx context.Context) (*Snapshot, Version, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.refresh(ctx)
}

// Afresh returns the keyset from a read that began after the call did. Callers that wait together share one.
func (k *Keeper) Afresh(ctx context.Context) (*Snapshot, error) {
	before := k.begun.Load()
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.begun.Load() != before {
		return k.Current(), k.lastErr
	}
	// It serves others too, so this caller's leaving must not end it.
	s, _, err := k.refresh(context.WithoutCancel(ctx))
	return s, err
}

// Unseen says why the store may hold orders that this replica lacks, going by the last look at it.
func (k *Keeper) Unseen() error { return unseen(k.StoreError()) }

// CatchUp is Unseen after a fresh read. It does not wait for a store that is already known to fail.
func (k *Keeper) CatchUp(ctx context.Context) error {
	if err := k.Unseen(); err != nil {
		return err
	}
	_, err := k.Afresh(ctx)
	return unseen(err)
}

func unseen(storeErr error) error {
	if _, harmless := errors.AsType[nothingNewer](storeErr); harmless {
		return nil
	}
	return storeErr
}

func (k *Keeper) refresh(ctx context.Context) (*Snapshot, Version, error) {
	k.begun.Add(1)
	version, err := k.load(ctx)
	k.lastErr = err
	k.keepCache()
	if s := k.Current(); s != nil && len(s.problems) > 0 {
		// A key's file may have arrived, or KMS may be back.
		if retried := newSnapshot(ctx, s.Keyset, s, k.Keys, k.Now()); len(retried.problems) < len(s.problems) {
			k.publish(retried)
		}
	}
	if ctx.Err() == nil {
		if was := k.StoreError(); err != nil && (was == nil || was.Error() != err.Error()) {
			k.Log.Error("cannot follow the keyset's store", "error", err, "haveKeyset", k.Current() != nil)
		}
		k.storeErr.Store(&err)
	}
	return k.Current(), version, err
}

func (k *Keeper) load(ctx context.Context) (Version, error) {
	storeCtx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	data, version, err := k.Store.LoadWithKeys(storeCtx)
	if errors.Is(err, ErrAbsent) && !k.seeded {
		if err := k.seed(storeCtx); err != nil {
			return "", err
		}
		data, version, err = k.Store.LoadWithKeys(storeCtx)
	}
	if errors.Is(err, ErrAbsent) {
		return "", nothingNewer{fmt.Errorf("%s %w, and a replica that has had a keyset never seeds again; see `kubelet-ca keyset --help`", k.Store, err)}
	}
	if err != nil {
		return "", fmt.Errorf("reading %s: %w", k.Store, err)
	}
	if k.wasRestored(data, version) {
		k.Log.Warn("a restore of etcd has put an older keyset in the store; writing the current one back", "revision", k.Current().Revision)
		if err := k.Store.Save(storeCtx, k.applied, version); err != nil && !errors.Is(err, ErrConflict) {
			return "", fmt.Errorf("writing %s: %w", k.Store, err)
		}
		data, version, err = k.Store.LoadWithKeys(storeCtx)
		if err != nil {
			return "", fmt.Errorf("reading %s: %w", k.Store, err)
		}
	}
	if err := k.apply(ctx, data, k.Store.String()); err != nil {
		return version, err
	}
	k.followed = version
	return version, nil
}

// wasRestored reports whether the store itself has gone back, and lost changes that this replica saw in it.
// They may be denials and retirements, which a new replica must not miss. An older keyset that somebody wrote has a newer version.
func (k *Keeper) wasRestored(data []byte, version Version) bool {
	// It may be at the very version of the last read, if this replica has made a change since.
	if !k.Store.IsNoNewer(version, k.followed) || bytes.Equal(data, k.applied) {
		return false
	}
	stored, err := Parse(data)
	return err == nil && stored.Revision < k.Current().Revision
}

func (k *Keeper) seed(ctx context.Context) error {
	first, err := k.Seed(ctx)
	if err != nil {
		return err
	}
	// A conflict means that another replica seeded first, which is as good.
	if err := Create(ctx, k.Store, first); err != nil && !errors.Is(err, ErrConflict) {
		return fmt.Errorf("writing %s: %w", k.Store, err)
	}
	return nil
}

func (k *Keeper) apply(ctx context.Context, data []byte, from string) error {
	if old := k.Current(); old == nil || !bytes.Equal(data, k.applied) {
		next, err := Parse(data)
		if err != nil {
			return fmt.Errorf("the keyset in %s %w", from, err)
		}
		if old != nil {
			if err := k.checkSuccession(old.Keyset, next, from); err != nil {
				return err
			}
		}
		k.applied = data
		k.seeded = true
		k.publish(newSnapshot(ctx, next, old, k.Keys, k.Now()))
		k.Log.Info("using the keyset", "from", from, "revision", next.Revision, "activeCA", next.Active().ID)
	}
	return nil
}

// keepCache compares with the file each time, since someone may have deleted or damaged it.
func (k *Keeper) keepCache() {
	if k.applied == nil {
		return
	}
	var err error
	if cached, _ := bounded.ReadFile(k.CacheFile, bounded.Large); !bytes.Equal(cached, k.applied) {
		err = writePrivate(k.CacheFile, k.applied)
	}
	if err != nil && !k.uncached {
		k.Log.Error("cannot cache the keyset", "error", err)
	}
	k.uncached = err != nil
}

// checkSuccession refuses to follow a store that an etcd restore has put on
// another course. That could trust a retired CA again, and lose the only copy of a key.
func (k *Keeper) checkSuccession(old, next *Keyset, from string) error {
	if next.Revision < old.Revision {
		return nothingNewer{fmt.Errorf("%s went back from revision %d to %d; see `kubelet-ca keyset --help`", from, old.Revision, next.Revision)}
	}
	stored := func(k *Keyset) []byte {
		data, _ := k.MarshalWithKeys() // both have been validated
		return data
	}
	if next.Revision == old.Revision && !bytes.Equal(stored(old), stored(next)) {
		return fmt.Errorf("%s holds another revision %d than this replica; see `kubelet-ca keyset --help`", from, old.Revision)
	}
	// No step removes a CA that has a key, so this is a forced restore, or a course that went on while this replica was away.
	losesKey := func(c *CA) bool { return c.Key.InKeyset() && next.Get(c.ID) == nil }
	if slices.ContainsFunc(old.CAs, losesKey) {
		aside := filepath.Join(filepath.Dir(k.CacheFile), fmt.Sprintf("keyset-replaced-%d.json", old.Revision))
		k.Log.Warn("the new keyset lacks a CA whose key only the old one holds; keeping that, until you delete it", "file", aside)
		return writePrivate(aside, stored(old))
	}
	return nil
}

func (k *Keeper) publish(s *Snapshot) {
	k.current.Store(s)
	k.Changed.Fire()
}

// Commit stores next, whose revision the caller has raised, if the store is still at was.
func (k *Keeper) Commit(ctx context.Context, next *Keyset, was Version) error {
	data, err := next.MarshalWithKeys()
	if err != nil {
		return err
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	// Once a write has begun, its outcome is worth knowing even if the caller has left.
	ctx = context.WithoutCancel(ctx)
	if err := k.save(ctx, data, was); err != nil {
		return err
	}
	defer k.keepCache()
	return k.apply(ctx, data, k.Store.String())
}

func (k *Keeper) save(ctx context.Context, data []byte, was Version) error {
	saveCtx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	err := k.Store.Save(saveCtx, data, was)
	if err == nil {
		return nil
	}
	if errors.Is(err, ErrConflict) {
		return refusal.New(refusal.KeysetConflict, "someone else changed the keyset first, so this changed nothing")
	}
	loadCtx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	if stored, _, loadErr := k.Store.LoadWithKeys(loadCtx); loadErr == nil && bytes.Equal(stored, data) {
		return nil // the write landed, and only its answer was lost
	}
	return refusal.New(refusal.KeysetUnavailable, "writing %s failed, and may or may not have landed: %v", k.Store, err).Because(err)
}
