"""Plain text of many kinds, on which models are quantized and their exports are tried."""

SAMPLE = """
I can't say that I liked it. Well, do you? It's not what we had in mind, is it! Oh no. Yes, please.
Why did the price of wheat fall in 1921? Who was she, and where is he now? How many are there?
What time does the museum open on Sundays? Can I bring my own food? When will this be over?
They said, "We'll see about that," and left. Let us go on as before; there is nothing else to do.
That is how it was, and so it has been ever since. Here is an example: you may want to try it again.
Set the flag to 0 (the default) if you don't need logging. Returns the number of bytes read, or -1.
This function is called once for each item in the list. See also the next section, and note 3(b).
Note: the file must exist, e.g. /etc/app.conf, or else an error is raised. Use --help for more.
The act of making something smaller; also, the state of being so made. Of or relating to the sea.
(Bot.) A genus of trees, found in warm countries, whose bark is used in dyeing. Not easily moved.
Patients who took the drug had 12% fewer infections than the controls (p < 0.05) after six weeks.
Shares rose by $2.50 on Tuesday, after the company had reported its first profit in three years.
The flow over a thin wing at high speed is computed, and the results are compared with experiment.
We may share your information with third parties, unless you tell us not to. All rights reserved.
Blessed is he that waiteth, for his days shall be long. O my friend, why hast thou gone from me?
A man's word should be as good as his deed, but few of us would care to be judged by either one.
If that were all, it would hardly matter. But then again, maybe not... Sorry, I'm not sure. Thanks!
She didn't know whether to laugh or to cry, so she did both. He's been here twice, hasn't he?
First, mix the flour with two eggs; then bake for 20-25 minutes. The team won 3-1 away from home.
In other words, the following two are the same thing: Now we have it. Of course, it does not work.
Toplantı yarın sabah başlayacak, ancak katılımcıların çoğu henüz kayıtlarını tamamlamadı.
Die Wohnung liegt im dritten Stock und wird ab nächstem Monat möbliert vermietet.
Il treno delle otto è stato cancellato, quindi siamo arrivati alla riunione con due ore di ritardo.
La biblioteca cierra los lunes, pero los libros se pueden devolver en el buzón de la entrada.
Поезд отправляется со второго пути, и билеты на него уже проданы.
이 문서는 프로그램을 설치하고 설정하는 방법을 설명합니다. 내일 아침에는 비가 올 것으로 예상됩니다.
この製品を使う前に、説明書をよく読んでください. 请在下午五点以前把文件交到办公室.
يفتح المتحف أبوابه كل يوم في الساعة التاسعة صباحا. कल सुबह बाज़ार में बहुत भीड़ थी.
"""
