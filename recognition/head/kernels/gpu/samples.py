"""Triton kernels for the work that is done once for each sample."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["labels", "ignore_index", "num_classes"])
def unit_embeddings_kernel(
    embeddings: tl.tensor,
    labels: tl.tensor,
    directions: tl.tensor,
    norms: tl.tensor,
    ignore_index: tl.tensor,
    num_classes: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    sample, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside, label = sample * width + columns, columns < width, tl.load(labels + sample)
    values = tl.load(embeddings + at, inside & (label != ignore_index), other=0.0)
    is_known = (label == ignore_index) | ((label >= 0) & (label < num_classes))
    norm = tl.where(is_known, tl.sqrt(tl.sum(values * values)), float("nan"))
    tl.store(directions + at, tl.where(norm == 0, 0.0, values / norm) + 0.0 * norm, inside)
    tl.store(norms + sample, norm.to(tl.float64))


@triton.jit(do_not_specialize=["of_norms"])
def embeddings_gradient_kernel(
    of_directions: tl.tensor,
    of_norms: tl.tensor,
    directions: tl.tensor,
    norms: tl.tensor,
    out: tl.tensor,
    has_of_norms: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    sample, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = sample * width + columns, columns < width
    direction = tl.load(directions + at, inside, other=0.0)
    slope = tl.load(of_directions + at, inside, other=0.0)
    norm = tl.load(norms + sample).to(tl.float32)
    across = (slope - direction * tl.sum(direction * slope)) / norm
    along = direction * tl.load(of_norms + sample, has_of_norms != 0, other=0.0).to(tl.float32)
    tl.store(out + at, tl.where(norm == 0, 0.0, across + along), inside)


@triton.jit(do_not_specialize=["labels", "first_class", "num_classes", "sub_centers"])
def targets_kernel(
    centers: tl.tensor,
    directions: tl.tensor,
    labels: tl.tensor,
    counted: tl.tensor,
    classes: tl.tensor,
    rows: tl.tensor,
    units: tl.tensor,
    cosines: tl.tensor,
    first_class: tl.tensor,
    num_classes: tl.tensor,
    sub_centers: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    sample, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = sample * width + columns, columns < width
    own = tl.load(labels + sample) - first_class
    held = (tl.load(counted + sample) != 0) & (own >= 0) & (own < num_classes)
    direction = tl.load(directions + at, inside, other=0.0).to(tl.float64)
    nearest, unit, cosine = own, tl.zeros((BLOCK,), tl.float32), tl.zeros((), tl.float64)
    row = own * sub_centers
    while row < (own + 1) * sub_centers:
        weights = tl.load(centers + row * width + columns, inside & held, other=0.0)
        weights /= tl.maximum(tl.sqrt(tl.sum(weights * weights)), 1e-12)
        product = tl.sum(weights.to(tl.float64) * direction)
        is_nearer = (row == own * sub_centers) | (product > cosine)
        nearest, cosine = tl.where(is_nearer, row, nearest), tl.where(is_nearer, product, cosine)
        unit = tl.where(is_nearer, weights, unit)
        row += 1
    tl.store(classes + sample, tl.where(held, own, num_classes))
    tl.store(rows + sample, tl.where(held, nearest, num_classes * sub_centers))
    tl.store(units + at, unit, inside)
    tl.store(cosines + sample, tl.where(held, cosine, 0.0))


@triton.jit(do_not_specialize=["length", "num_classes", "size"])
def stream_kernel(
    stream: tl.tensor,
    first_seen: tl.tensor,
    length: tl.tensor,
    num_classes: tl.tensor,
    positives: tl.tensor,
    draws: tl.tensor,
    size: tl.tensor,
    ENTRIES: tl.constexpr,
) -> None:
    at = tl.program_id(0) * ENTRIES + tl.arange(0, ENTRIES)
    drawn = tl.load(draws + at - size, (at >= size) & (at < length), other=0) % num_classes
    classes = tl.where(at < size, tl.load(positives + at, at < size), drawn)
    tl.store(stream + at, classes, at < length)
    tl.store(first_seen + classes, length, at < length)


@triton.jit(do_not_specialize=["length", "num_classes"])
def earliest_kernel(
    stream: tl.tensor,
    first_seen: tl.tensor,
    length: tl.tensor,
    num_classes: tl.tensor,
    is_new: tl.tensor,
    SETTLED: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    """One launch settles each class's first place in the stream, and the next marks those."""
    at = tl.program_id(0) * ENTRIES + tl.arange(0, ENTRIES)
    classes = tl.load(stream + at, at < length, other=num_classes)
    if SETTLED:
        first = tl.load(first_seen + classes, classes < num_classes, other=-1)
        tl.store(is_new + at, first == at, at < length)
    else:
        tl.atomic_min(first_seen + classes, at, classes < num_classes, sem="relaxed")


@triton.jit
def sample_gradients_kernel(
    units: tl.tensor,
    slopes: tl.tensor,
    of_terms: tl.tensor,
    of_directions: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    headroom: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The rows of `out` are the two factors, and each sample's own magnitude."""
    sample, size, columns = tl.program_id(0).to(tl.int64), tl.num_programs(0), tl.arange(0, BLOCK)
    at, inside = sample * width + columns, columns < width
    of_target, of_sum = tl.load(of_terms + sample), tl.load(of_terms + 2 * size + sample) * scale
    gradient = tl.load(slopes + at, inside) / headroom * of_sum.to(tl.float32)
    gradient += tl.load(units + at, inside) * of_target.to(tl.float32)
    tl.store(of_directions + at, gradient, inside)
    largest = tl.maximum(tl.maximum(tl.abs(of_target), tl.abs(of_sum)), 1e-30)
    tl.store(out + sample, of_target * headroom)
    tl.store(out + size + sample, of_sum)
    # On a GPU, the maximum drops a NaN.
    tl.store(out + 2 * size + sample, largest / headroom + 0.0 * (of_target + of_sum))


@triton.jit(do_not_specialize=["factors", "start", "count", "size"])
def add_samples_kernel(
    gradient: tl.tensor,
    places: tl.tensor,
    samples: tl.tensor,
    directions: tl.tensor,
    factors: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The first program at a place adds all its samples in order. Atomics would vary the order."""
    entry, columns = tl.program_id(0), tl.arange(0, BLOCK)
    place, inside = tl.load(places + entry), columns < width
    is_first = tl.load(places + entry - 1, entry > 0, other=-1) != place
    if is_first & (place >= start) & (place < start + count):
        at = (place - start) * width + columns
        total = tl.load(gradient + at, inside)
        while tl.load(places + entry, entry < size, other=-1) == place:
            sample = tl.load(samples + entry)
            direction = tl.load(directions + sample * width + columns, inside)
            total += direction * tl.load(factors + sample)
            entry += 1
        tl.store(gradient + at, total, inside)


@triton.jit(do_not_specialize=["size", "ranks", "rank"])
def loss_kernel(
    shards: tl.tensor,
    norms: tl.tensor,
    counted: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    ranks: tl.tensor,
    rank: tl.tensor,
    scale: tl.tensor,
    strength: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    lower: tl.tensor,
    fallback_below: tl.tensor,
    fallback_lower: tl.tensor,
    follows: tl.tensor,
    SAMPLES: tl.constexpr,
) -> None:
    """The loss for the target logit cos(θ + m) − `lower`, and its gradient, in closed form.

    The rows of `out` are those of `LOSS_ROWS`. The slope of the margin counts where `follows` is 1.
    """
    at = tl.program_id(0) * SAMPLES + tl.arange(0, SAMPLES)
    inside = at < size
    cosine = tl.zeros((SAMPLES,), tl.float64)
    peak, sums = tl.load(shards + size + at, inside, other=0.0), tl.zeros((SAMPLES,), tl.float64)
    shard = 0
    while shard < ranks:
        first = shards + 3 * shard * size + at
        cosine += tl.load(first, inside, other=0.0)
        own_peak, own_sums = (
            tl.load(first + size, inside, other=0.0),
            tl.load(first + 2 * size, inside, other=0.0),
        )
        shrink = tl.exp(-scale * tl.abs(own_peak - peak))
        sums = tl.where(own_peak > peak, sums * shrink + own_sums, sums + own_sums * shrink)
        peak = tl.maximum(peak, own_peak)
        shard += 1

    limit = 1 - tl.full((), 1e-7, tl.float64)
    is_clamped = (sin != 0) & (tl.abs(cosine) > limit)
    clamped = tl.where(is_clamped, tl.where(cosine > 0, limit, -limit), cosine)
    sine = tl.where(sin != 0, tl.sqrt(1 - clamped * clamped), 1.0)
    falls_back = cosine <= fallback_below
    logit = tl.where(falls_back, cosine - fallback_lower, clamped * cos - sine * sin) - lower
    slope = tl.where(falls_back, 1.0, tl.where(is_clamped, 0.0, cos + sin * clamped / sine))
    logit = cosine + strength * (logit - cosine)
    slope = 1 + strength * follows * (slope - 1)

    sums = tl.where(sums == 0, 1.0, sums)  # With no negative, the peak alone makes the loss 0.
    excess = scale * (peak - logit) + tl.log(sums)
    loss = tl.where(excess > 0, excess, 0.0) + tl.log(1 + tl.exp(-tl.abs(excess)))
    total, start = 0, 0
    while start < size:
        others = start + tl.arange(0, SAMPLES)
        total += tl.sum(tl.load(counted + others, others < size, other=0).to(tl.int32))
        start += SAMPLES
    share = tl.load(counted + at, inside, other=0).to(tl.float64) / tl.maximum(total, 1)
    of_excess = share * tl.exp(excess - loss)
    own_peak = tl.load(shards + (3 * rank + 1) * size + at, inside, other=0.0)
    tl.store(out + at, share * loss, inside)
    tl.store(out + size + at, tl.where(cosine > peak, share, 0.0), inside)
    tl.store(out + 2 * size + at, share * cosine, inside)
    tl.store(out + 3 * size + at, share * tl.load(norms + at, inside), inside)
    tl.store(out + 4 * size + at, -scale * slope * of_excess, inside)
    tl.store(out + 5 * size + at, 0.0, inside)
    tl.store(out + 6 * size + at, of_excess * tl.exp(scale * (own_peak - peak)) / sums, inside)
    tl.store(out + 7 * size + at, logit, inside)
    tl.store(out + 8 * size + at, loss, inside)


# Shares of the mean loss and of its three statistics; the gradient for this rank's three softmax
# terms; the target logits; the losses.
LOSS_ROWS = (4, 3, 1, 1)
