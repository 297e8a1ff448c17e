"""Small Keras scripts. Each takes a strategy's scope and a folder, and returns what must equal one process's result."""

import os
import sys
import traceback

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

RNG = np.random.default_rng(0)
# With batches of 12, the last has one row, so some workers have none.
X = RNG.normal(size=(37, 6)).astype("float32")
Y = (X[:, :2].sum(1, keepdims=True) + 0.1 * RNG.normal(size=(37, 1))).astype("float32")
LABELS = (X[:, 0] > 0).astype("int32") + (X[:, 1] > 0)
WEIGHTS = RNG.uniform(0.1, 2, 37).astype("float32")
TOKENS = RNG.integers(1, 20, (37, 7)) * (np.arange(7) < RNG.integers(2, 8, (37, 1)))
IMAGES = RNG.uniform(size=(37, 8, 8, 3)).astype("float32")
BATCH = 12
CASES = {}
seen_rows = []


def run_all(names, folder, is_distributed):
    """For each case: its result or its error, and whether each `Witness` saw only a part of the batch."""
    strategy = tf.distribute.MultiWorkerMirroredStrategy() if is_distributed else tf.distribute.get_strategy()
    if is_distributed:
        # A trace may be given up after a witness has seen it.
        sys.modules["_tfcluster_keras.step"].say_once = lambda _: seen_rows.append(False)
    found = {}
    for name in names:
        keras.utils.set_random_seed(1)
        seen_rows.clear()
        os.makedirs(own := os.path.join(folder, name), exist_ok=True)
        try:
            result = keras.tree.map_structure(np.asarray, CASES[name](strategy.scope, own))
        except Exception:
            result = traceback.format_exc()
        found[name] = result, list(seen_rows)
    return found


def case(function):
    CASES[function.__name__] = function
    return function


def witness(tensor):
    module = sys.modules.get("_tfcluster_keras.sharing.tracer")
    if (tracing := module and module.current()) and tracing.is_active and tracing.splits:
        seen_rows.append(bool(tracing.shares.split_of(tensor)))
    return tensor


class Witness(layers.Identity):
    def call(self, inputs):
        return witness(inputs) * 1


def dense(*middle, outputs=1, **options):
    first = layers.Dense(8, "tanh", **options)
    return keras.Sequential([keras.Input([6]), first, *middle, Witness(), layers.Dense(outputs)])


def compiled(scope, make=dense, loss="mse", optimizer=lambda: keras.optimizers.SGD(0.05, 0.9), **options):
    with scope():
        model = make()
        model.compile(optimizer(), loss, **{key: one() if callable(one) else one for key, one in options.items()})
    return model


def fitted(model, x=X, y=Y, epochs=2, callbacks=(), **options):
    by_batch = []
    record = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: by_batch.append({key: float(np.sum(one)) for key, one in logs.items()})
    )
    if y is not None or isinstance(x, np.ndarray):
        options.setdefault("batch_size", BATCH)
    options.setdefault("shuffle", False)
    history = model.fit(x, y, epochs=epochs, verbose=0, callbacks=[*callbacks, record], **options).history
    return {"weights": model.get_weights(), "history": history, "by_batch": by_batch}


def batches(x=X, y=Y):
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(BATCH)


def rank():
    return int(os.environ["TFCLUSTER_RANK"])


@case
def uneven_batches_and_validation(scope, folder):
    model = compiled(scope, metrics=["mae"])
    result = fitted(model, validation_split=0.3, sample_weight=WEIGHTS)
    return result, model.evaluate(X, Y, 5, verbose=0), model.predict(X, 7, verbose=0)


@case
def generator_that_yields_views(scope, folder):
    memory = np.zeros(37 * 16 + 16, "float32")
    wide = memory[-memory.ctypes.data % 64 // 4 :][: 37 * 16].reshape(37, 16)
    wide[:, :6] = X
    before = wide.copy()
    model = compiled(scope, lambda: keras.Sequential([keras.Input([16]), Witness(), layers.Dense(1, "relu")]))
    source = ((wide[at : at + BATCH], Y[at : at + BATCH]) for _ in range(2) for at in range(0, 37, BATCH))
    return fitted(model, source, None, steps_per_epoch=4), wide - before


@case
def py_dataset(scope, folder):
    class Source(keras.utils.PyDataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return X[index * BATCH :][:BATCH], Y[index * BATCH :][:BATCH], WEIGHTS[index * BATCH :][:BATCH]

    return fitted(compiled(scope), Source(), None, validation_data=Source())


@case
def seeded_shuffles(scope, folder):
    source = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(37, seed=3).batch(BATCH)
    return fitted(compiled(scope), source, None), fitted(compiled(scope), shuffle=True)


@case
def shuffle_with_no_seed_is_one_pass(scope, folder):
    class Tally(keras.Model):
        def __init__(self):
            super().__init__()
            self.counts = self.add_weight([37], "zeros", trainable=False)

        def train_step(self, rows):
            self.counts.assign_add(tf.reduce_sum(witness(tf.one_hot(rows, 37)), 0))
            return {"rows": tf.reduce_sum(self.counts)}

    tf.random.set_seed(None)
    model = compiled(scope, Tally, None)
    model.fit(tf.data.Dataset.range(37).shuffle(37).batch(BATCH), epochs=3, verbose=0, shuffle=False)
    return model.counts.numpy()


@case
def files(scope, folder):
    paths = [os.path.join(folder, f"{rank()}-{part}.txt") for part in range(3)]
    for part, path in enumerate(paths):
        np.savetxt(path, np.c_[X, Y][part::3])
    rows = tf.data.TextLineDataset(paths).map(
        lambda line: tf.ensure_shape(tf.strings.to_number(tf.strings.split(line)), [7])
    )
    source = rows.batch(BATCH).map(lambda row: (row[:, :6], row[:, 6:]))
    model = compiled(scope)
    return fitted(model, source, None), model.predict(source, verbose=0)


@case
def distributed_datasets(scope, folder):
    def own_part(context):
        parts = context.num_input_pipelines
        return batches().map(
            lambda *batch: [
                one[len(one) * context.input_pipeline_id // parts : len(one) * (context.input_pipeline_id + 1) // parts]
                for one in batch
            ]
        )

    first, second = compiled(scope), compiled(scope)
    strategy = first.distribute_strategy
    parts = strategy.distribute_datasets_from_function(own_part)
    whole = strategy.experimental_distribute_dataset(batches())
    return fitted(first, whole, None), fitted(second, parts, None), second.evaluate(parts, verbose=0)


@case
def accumulation_and_ema(scope, folder):
    options = {"gradient_accumulation_steps": 3, "use_ema": True, "ema_overwrite_frequency": 2, "weight_decay": 0.1}
    return fitted(compiled(scope, optimizer=lambda: keras.optimizers.Adam(0.01, **options)), epochs=3)


@case
def steps_per_execution(scope, folder):
    model = compiled(scope, steps_per_execution=3)
    return fitted(model), model.predict(X, 5, verbose=0)


@case
def clipping_and_constraints(scope, folder):
    return [
        fitted(
            compiled(
                scope,
                lambda: dense(kernel_constraint="unit_norm"),
                optimizer=lambda k=key: keras.optimizers.SGD(**{k: 0.1}),
            )
        )
        for key in ("clipnorm", "global_clipnorm", "clipvalue")
    ]


@case
def loss_scaling_when_one_row_overflows(scope, folder):
    y = Y.copy()
    y[13] = 1e36
    model = compiled(scope, optimizer=lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.05)))
    return fitted(model, y=y)["weights"], model.optimizer.dynamic_scale.numpy()


@case
def reductions_and_class_weights(scope, folder):
    def classify(reduction):
        loss = keras.losses.SparseCategoricalCrossentropy(True, reduction=reduction)
        model = compiled(scope, lambda: dense(outputs=3), loss, weighted_metrics=["accuracy"])
        return fitted(model, y=LABELS, class_weight={0: 1, 1: 0.3, 2: 2})

    return classify("mean_with_sample_weight"), classify("sum")


@case
def masked_sequences(scope, folder):
    def make():
        recurrent = layers.Bidirectional(layers.LSTM(4, return_sequences=True, dropout=0.2, recurrent_dropout=0.2))
        middle = [recurrent, layers.BatchNormalization(), layers.GRU(4, return_sequences=True), Witness()]
        return keras.Sequential([keras.Input([7], dtype="int32"), layers.Embedding(20, 5, mask_zero=True), *middle])

    loss = keras.losses.SparseCategoricalCrossentropy(True)
    return fitted(compiled(scope, make, loss, weighted_metrics=["accuracy"]), TOKENS, TOKENS % 4)


@case
def attention_over_lengths_that_vary(scope, folder):
    class Positions(layers.Layer):
        def __init__(self):
            super().__init__()
            self.table = layers.Embedding(7, 8)

        def call(self, x):
            return x + self.table(ops.arange(ops.shape(x)[1]))

    def make():
        x = Positions()(layers.Embedding(20, 8)(tokens := keras.Input([None], dtype="int32")))
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x, use_causal_mask=True))
        x = layers.GlobalAveragePooling1D()(
            Witness()(layers.Dense(8, "silu")(layers.Conv1D(8, 2, activation="gelu")(x)))
        )
        return keras.Model(tokens, layers.Dense(1)(x))

    source = batches(TOKENS).enumerate().map(lambda step, batch: (batch[0][:, : 7 - step], batch[1]))
    return fitted(compiled(scope, make, optimizer=lambda: keras.optimizers.SGD(0.02, clipnorm=0.5)), source, None)


@case
def batch_normalization(scope, folder):
    return fitted(
        compiled(scope, lambda: dense(layers.BatchNormalization(), layers.BatchNormalization(synchronized=True))),
        X[:35],
        Y[:35],
    )


@case
def random_layers(scope, folder):
    kinds = (layers.Dropout, layers.GaussianNoise, layers.GaussianDropout, layers.AlphaDropout)
    return fitted(compiled(scope, lambda: dense(*(kind(0.2) for kind in kinds))))


@case
def images(scope, folder):
    def make():
        augment = [layers.Rescaling(2, -1), layers.RandomFlip(), layers.RandomRotation(0.1), layers.RandomZoom(0.1)]
        body = [layers.Conv2D(4, 3, activation="tanh"), layers.SpatialDropout2D(0.2), layers.MaxPooling2D()]
        body += [layers.Conv2DTranspose(2, 2, 2), layers.SeparableConv2D(2, 3), layers.UpSampling2D(), layers.Flatten()]
        return keras.Sequential([keras.Input([8, 8, 3]), *augment, *body, Witness(), layers.Dense(3, "softmax")])

    return fitted(compiled(scope, make, "sparse_categorical_crossentropy", metrics=["accuracy"]), IMAGES, LABELS)


@case
def text(scope, folder):
    def make():
        words = layers.TextVectorization(vocabulary=list(map(str, range(20))), output_sequence_length=7)
        rest = [layers.Embedding(22, 4), layers.GlobalAveragePooling1D(), layers.Dense(4), Witness(), layers.Dense(1)]
        return keras.Sequential([keras.Input([], dtype="string"), words, *rest])

    return fitted(compiled(scope, make), batches([" ".join(map(str, row)) for row in TOKENS]), None)


@case
def one_table_for_rows_and_for_all_items(scope, folder):
    class Scores(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = layers.Embedding(20, 4)

        def call(self, tokens):
            return witness(ops.mean(self.table(tokens), 1)) @ ops.transpose(self.table(ops.arange(20)))

    loss = keras.losses.SparseCategoricalCrossentropy(True)
    return fitted(compiled(scope, Scores, loss, lambda: keras.optimizers.Adagrad(0.1, clipnorm=0.1)), TOKENS, LABELS)


@case
def half_precision_overflows_alike(scope, folder):
    def make():
        return keras.Sequential(
            [keras.Input([1]), Witness(), layers.Dense(1, dtype="mixed_float16", kernel_initializer="zeros")]
        )

    model = compiled(scope, make, optimizer=lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.0)))
    model.fit(np.ones((12, 1)), np.full((12, 1), 1.5), epochs=3, verbose=0)
    return model.optimizer.dynamic_scale.numpy()


@case
def metric_for_each_label(scope, folder):
    model = compiled(
        scope,
        lambda: keras.Sequential([dense(outputs=2), layers.Activation("sigmoid")]),
        "binary_crossentropy",
        metrics=lambda: [keras.metrics.AUC(multi_label=True, name="auc")],
    )
    return fitted(model, y=(X[:, :2] > 0).astype("float32"))


@case
def unshared_custom_gradient(scope, folder):
    @tf.custom_gradient
    def clipped(x):
        return x * 1, lambda gradient: tf.clip_by_norm(gradient, 0.1)

    return fitted(compiled(scope, lambda: dense(layers.Lambda(lambda x: clipped(x), output_shape=(8,)))))


@case
def regularizers(scope, folder):
    return fitted(compiled(scope, lambda: dense(kernel_regularizer="l2", activity_regularizer="l1")))


@case
def metrics_that_are_not_means(scope, folder):
    def root(y_true, y_pred):
        return ops.sqrt(ops.mean(ops.square(y_true - y_pred)))

    with scope():
        kinds = (keras.metrics.AUC, keras.metrics.Precision, keras.metrics.TruePositives, keras.metrics.R2Score)
        metrics = [kind(name=kind.__name__) for kind in kinds]
    model = compiled(
        scope, lambda: keras.Sequential([dense(), layers.Activation("sigmoid")]), root, metrics=[*metrics, root]
    )
    return fitted(model, y=(Y > 0).astype("float32")), metrics[2].result()


@case
def several_outputs(scope, folder):
    def make():
        inputs = {"a": keras.Input([6], name="a"), "b": keras.Input([6], name="b")}
        x = Witness()(layers.Dense(4)(layers.Concatenate()(list(inputs.values()))))
        return keras.Model(inputs, [layers.Dense(1, name="y")(x), layers.Dense(3, "softmax", name="label")(x)])

    model = compiled(scope, make, ["huber", "sparse_categorical_crossentropy"], loss_weights=[1, 0.3])
    return fitted(model, {"a": X, "b": X[::-1]}, [Y, LABELS])


@case
def compiled_outside_the_scope(scope, folder):
    with scope():
        model = dense()
    model.compile("adam", "mse", metrics=["mae"])
    return fitted(model)


@case
def all_inside_the_scope_and_unbuilt(scope, folder):
    with scope():
        model = keras.Sequential([layers.Dense(4), layers.Dropout(0.1), Witness(), layers.Dense(1)])
        model.compile("rmsprop", "mse", metrics=["mae"])
        return fitted(model), model.evaluate(X, Y, verbose=0)


@case
def on_batch(scope, folder):
    model = compiled(scope, metrics=["mae"])
    logs = [model.train_on_batch(X[:size], Y[:size]) for size in (12, 5, 1)]
    return logs, model.test_on_batch(X, Y), model.predict_on_batch(X[:5]), model.get_weights()


@case
def the_leader_alone(scope, folder):
    model = compiled(scope, metrics=["mae"])
    alone = [keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: model.predict(X, verbose=0))] * (rank() == 0)
    alone += [keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch))] * (rank() == 0)
    stop = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **_logs: setattr(
            model, "stop_training", rank() == 0 and model.optimizer.iterations == 10
        )
    )
    weights = fitted(model, epochs=5, callbacks=[*alone, stop])["weights"]
    if rank() == 0:
        model.evaluate(X, Y, verbose=0)
        model.get_metrics_result()
        model.save(os.path.join(folder, "model.keras"))
    return weights


@case
def callbacks_and_files(scope, folder):
    best, log, model = os.path.join(folder, "best.keras"), os.path.join(folder, "log.csv"), compiled(scope)
    callbacks = [
        keras.callbacks.ModelCheckpoint(best, save_best_only=True),
        keras.callbacks.CSVLogger(log, append=True),
        keras.callbacks.BackupAndRestore(os.path.join(folder, "backup")),
        keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=1),
        keras.callbacks.EarlyStopping(patience=2, min_delta=1, restore_best_weights=True),
    ]
    result = fitted(model, epochs=6, callbacks=callbacks, validation_data=(X, Y))
    names = sorted(os.listdir(folder))
    with scope():
        loaded = keras.saving.load_model(best, custom_objects={"Witness": Witness})
    return result, np.loadtxt(log, delimiter=",", skiprows=1), names == ["best.keras", "log.csv"], fitted(loaded)


def custom(scope, compute_loss, **options):
    class Custom(keras.Sequential):
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                loss = compute_loss(self, x, y, self(x, training=True))
            self.optimizer.apply(tape.gradient(loss, self.trainable_variables), self.trainable_variables)
            self.metrics[0].update_state(loss)
            return {"loss": self.metrics[0].result(), "last": loss}

    return fitted(
        compiled(scope, lambda: Custom([keras.Input([6]), *dense(kernel_regularizer="l2").layers]), **options)
    )


@case
def custom_steps_that_keep_the_contract(scope, folder):
    with scope():
        strategy = tf.distribute.get_strategy()
    n = strategy.num_replicas_in_sync
    return [
        custom(scope, compute_loss)
        for compute_loss in (
            lambda model, x, y, p: model.compute_loss(x, y, p),
            lambda model, x, y, p: (
                tf.nn.compute_average_loss((y - p) ** 2) + tf.nn.scale_regularization_loss(model.losses)
            ),
            lambda model, x, y, p: tf.reduce_sum((y - p) ** 2) / BATCH,
            lambda model, x, y, p: tf.reduce_mean((y - p) ** 2) / strategy.num_replicas_in_sync,
            lambda model, x, y, p: 0.5 * tf.reduce_mean((y - p) ** 2) / n,
            lambda model, x, y, p: tf.reduce_sum((y - p) ** 2) / tf.cast(tf.shape(x)[0] * n, tf.float32) / 3,
        )
    ]


@case
def custom_steps_that_do_not(scope, folder):
    def contrast(model, x, y, p):
        return tf.reduce_mean(tf.nn.softmax(tf.matmul(p, y, transpose_b=True))[:, 0] * p[:, 0])

    def penalty(model, x, y, p):
        with tf.GradientTape() as tape:
            tape.watch(x)
            score = tf.sqrt(tf.reduce_mean(model(x) ** 2))
        return tf.reduce_mean((y - p) ** 2) + tf.reduce_sum(tape.gradient(score, x) ** 2)

    def mean(model, x, y, p):
        return ops.mean(ops.square(y - p)) + sum(model.losses)

    return [custom(scope, compute_loss) for compute_loss in (mean, contrast, penalty)]


@case
def adversarial(scope, folder):
    class Gan(keras.Model):
        def __init__(self):
            super().__init__()
            self.maker, self.judge = dense(outputs=6), dense()
            self.seeds = keras.random.SeedGenerator(5)
            self.for_maker, self.for_judge = keras.optimizers.SGD(0.1), keras.optimizers.SGD(0.1, 0.5)
            self.entropy = keras.losses.BinaryCrossentropy(True)

        @tf.function
        def train_step(self, real):
            rows = tf.shape(real)[0]
            fake = self.maker(keras.random.normal((rows, 6), seed=self.seeds))
            labels = tf.concat([tf.ones((rows, 1)), tf.zeros((rows, 1))], 0)
            with tf.GradientTape() as tape:
                judged = self.entropy(labels, self.judge(tf.concat([fake, real], 0)))
            self.for_judge.apply(tape.gradient(judged, self.judge.weights), self.judge.weights)
            with tf.GradientTape() as tape:
                noise = tf.random.stateless_normal((rows, 6), self.seeds.next())
                made = self.entropy(tf.zeros((rows, 1)), self.judge(self.maker(noise)))
            self.for_maker.apply(tape.gradient(made, self.maker.weights), self.maker.weights)
            return {"judged": judged, "made": made}

    return fitted(compiled(scope, Gan, None), y=None)


EXPRESSIONS = [
    lambda x: tf.reshape(tf.reshape(x, [-1, 3]) ** 2, [tf.shape(x)[0], -1]),
    lambda x: tf.transpose(tf.nn.softmax(tf.transpose(tf.stack([x, x * x]), [2, 1, 0])), [1, 0, 2])[..., None, 0][
        :, :, 0
    ],
    lambda x: x - tf.reduce_mean(x, 0) + tf.stop_gradient(tf.reduce_max(x, 0)) / tf.cast(tf.size(x), tf.float32),
    lambda x: tf.einsum("...i,...j->...ij", x, x)[:, 1] + tf.concat(tf.split(x, 2, 1)[::-1], -1),
    lambda x: tf.pad(tf.tile(x[:, :2], [1, 2]), [[0, 0], [1, 1]]) * tf.one_hot(tf.argmax(x, 1), 6),
    lambda x: tf.gather(x, [5, 4, 3, 2, 1, 0], axis=1) + tf.gather(x, tf.argsort(x), batch_dims=1) + tf.cumsum(x, 1),
    lambda x: tf.broadcast_to(x[:, :1], tf.shape(x)) + tf.cast(tf.range(tf.shape(x)[0]), tf.float32)[:, None] / 9,
    lambda x: x + tf.cumsum(x) / 9 + x[::-1] + x[:1] + tf.reduce_max(x, 0) + tf.roll(x, 1, 0),
    lambda x: x + tf.reduce_mean(x[:, None] * x[None], 1),
    lambda x: x + tf.cond(tf.reduce_sum(x) > 0, lambda: x * x, lambda: x - tf.reduce_mean(x)),
    lambda x: tf.matmul(x[:1], tf.ones([6, 6]) / 6) + x,
    lambda x: tf.matmul(x[:1], tf.ones([6, 6]) / 6) * tf.ones(tf.shape(x)) + x,
    lambda x: x + tf.reduce_mean(tf.reshape(tf.concat([x, x], 1), [-1, 2, 3, 2])),
    lambda x: x + tf.map_fn(lambda row: row * row, x),
    lambda x: x + tf.reduce_sum(tf.boolean_mask(x, x[:, 0] > 0), 0) / 9,
]


@case
def ops_along_and_across_the_rows(scope, folder):
    def make():
        x = layers.Dense(6, "tanh")(inputs := keras.Input([6]))
        results = [layers.Lambda(lambda x, f=f: witness(f(x)), output_shape=(6,))(x) for f in EXPRESSIONS]
        return keras.Model(inputs, layers.Dense(1)(layers.Concatenate()(results)))

    return fitted(compiled(scope, make, optimizer=lambda: keras.optimizers.SGD(0.003)))


@case
def unshared_fixed_batch_size(scope, folder):
    def make():
        return keras.Sequential([keras.Input([6], BATCH), layers.Lambda(lambda x: x / x.shape[0]), *dense().layers])

    return fitted(
        compiled(scope, make), tf.data.Dataset.from_tensor_slices((X, Y)).batch(BATCH, drop_remainder=True), None
    )


@case
def unshared_stateful_and_eager(scope, folder):
    def make():
        return keras.Sequential([keras.Input([6, 1], BATCH), layers.SimpleRNN(3, stateful=True), layers.Dense(1)])

    return fitted(compiled(scope, make), X[:36, :, None], Y[:36]), fitted(compiled(scope, run_eagerly=True))


@case
def loop_of_the_scripts_own_afterwards(scope, folder):
    with scope():
        error = keras.metrics.MeanAbsoluteError()
    model = compiled(scope, metrics=[error])
    fitted(model)
    strategy = model.distribute_strategy

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.nn.compute_average_loss((y - model(x)) ** 2, global_batch_size=BATCH)
        error.update_state(y, model(x))
        model.optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    run = tf.function(lambda batch: strategy.run(step, batch))
    for batch in strategy.experimental_distribute_dataset(batches(X[:36], Y[:36])):
        run(batch)
    return model.get_weights(), error.result()
